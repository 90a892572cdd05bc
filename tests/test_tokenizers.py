import pytest
from conftest import SENTENCES
from hypothesis import example, given
from hypothesis import strategies as st

from headway import OptionError
from headway.text.learn import learn_tokenizer

BPE = learn_tokenizer("bpe", [*SENTENCES, "नमस्ते दुनिया", "[PAD] [SEP]"] * 3, 400, False)


@given(st.text())
@example("नमस्ते दुनिया, 你好世界, مرحبا, Привет 👩‍👩‍👧 e\u0301\r\n\t  \x00 [SEP]")
@example(" " * 500 + "a" * 500 + "1" * 500)
def test_any_text_survives_bpe(text):
    assert BPE.decode(BPE.encode([text])[0]) == text


def test_bpe_learns_whole_words_in_scripts_with_combining_marks():
    assert [len(ids) for ids in BPE.encode([" morning", "नमस्ते"])] == [1, 1]


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_text_that_spells_a_special_token_stays_text(kind):
    text = "[PAD] [CLS] [SEP] [UNK]"
    tokenizer = learn_tokenizer(kind, [text] * 5, 300, False)
    (ids,) = tokenizer.encode([text])
    assert min(ids) >= len(tokenizer.special)
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("kind", ["char", "word"])
def test_vocabularies_start_with_the_special_tokens_and_mark_unknown_text(kind):
    tokenizer = learn_tokenizer(kind, SENTENCES, 1000, True)
    assert [tokenizer.core.id_to_token(i) for i in range(4)] == ["[PAD]", "[CLS]", "[SEP]", "[UNK]"]
    assert tokenizer.encode(["Z"], frame=True) == [[1, 3]]
    assert tokenizer.decode(tokenizer.encode(SENTENCES)[0]) == SENTENCES[0]


def test_words_keep_their_punctuation_and_lines():
    text = "Don't stop (yet), my well-read friend!\nWhy?"
    tokenizer = learn_tokenizer("word", [text], 100, False)
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_a_sentence_without_spaces_is_not_one_word():
    tokenizer = learn_tokenizer("word", [text := "今天有12只猫。"], 100, False)
    (ids,) = tokenizer.encode([text])
    assert len(ids) == 7 and tokenizer.decode(ids) == text


def test_a_vocabulary_limit_keeps_the_commonest():
    tokenizer = learn_tokenizer("char", ["aaabbc"], 6, False)
    assert tokenizer.encode(["abc"]) == [[4, 5, 3]]
    with pytest.raises(OptionError, match="at least 259"):
        learn_tokenizer("bpe", SENTENCES, 100, False)
