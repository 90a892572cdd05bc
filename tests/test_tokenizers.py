import json
from pathlib import Path

import pytest
import transformers
from checkpoints import (
    AWKWARD,
    CHAT_TEMPLATE,
    FAMILIES,
    assert_same_tokens,
    edit_json,
    small_tokenizer,
    their_tokenizer,
)
from conftest import SENTENCES
from hypothesis import example, given
from hypothesis import strategies as st

from headway import ModelError, OptionError
from headway.checkpoint.stored import Stored
from headway.text.learn import learn_tokenizer
from headway.text.pretrained import restore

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


def write_tokenizer(family, model_type=None, **options):
    """With a config.json, which is all that a tokenizer needs beside it."""
    small_tokenizer(family).save_pretrained("m")
    transformers.AutoConfig.for_model(model_type or family).save_pretrained("m")
    edit_json("m/tokenizer_config.json", **options)


def same_as_theirs():
    ours = Stored("m").tokenizer
    assert_same_tokens(ours, theirs := their_tokenizer("m"))
    again = restore(json.loads(json.dumps(ours.state())))
    assert_same_tokens(again, theirs)
    assert vars(again) | {"core": None} == vars(ours) | {"core": None}
    return ours


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoints_tokenizer_gives_the_same_ids(family):
    write_tokenizer(family)
    ours = same_as_theirs()
    roles = [ours.core.id_to_token(i) for i in (ours.pad_id, ours.start_id, ours.end_id)]
    assert " ".join(roles) in {
        "[PAD] [CLS] [SEP]",
        "<pad> <s> </s>",
        "</s> <s> </s>",
        "<|endoftext|> <|endoftext|> <|endoftext|>",
    }
    assert ours.chat_template == (CHAT_TEMPLATE if "qwen" in family else None)


@pytest.mark.parametrize(
    ("family", "model_type", "options"),
    [
        ("bert", None, {"do_lower_case": False}),
        ("bert", None, {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", None, {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bert", "roberta", {}),
        ("roberta", None, {"add_prefix_space": True}),
        ("xlm-roberta", "bert", {"add_prefix_space": False}),
        ("gpt2", None, {"add_prefix_space": True, "add_bos_token": True}),
        ("gpt2", "llama", {}),
        ("gpt2", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("gpt2", "qwen2", {}),
        ("llama", None, {"legacy": True}),
        ("llama", None, {"add_prefix_space": False}),
        ("modernbert", None, {"tokenizer_class": "BertTokenizer"}),
    ],
)
def test_the_settings_outrank_tokenizer_json_where_they_do_in_transformers(
    family, model_type, options
):
    write_tokenizer(family, model_type, **options)
    same_as_theirs()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("distilbert", {}),
        ("bert", {"do_lower_case": False}),
        ("roberta", {}),
        ("gpt2", {"add_bos_token": True}),
        ("qwen2", {}),
    ],
)
def test_a_bare_vocabulary_will_do(family, options):
    write_tokenizer(family)
    small_tokenizer(family).backend_tokenizer.model.save("m")
    Path("m/tokenizer.json").unlink()
    Path("m/tokenizer_config.json").write_text(json.dumps(options))
    Path("m/added_tokens.json").write_text(json.dumps({"spaces": len(small_tokenizer(family))}))
    assert same_as_theirs().encode(["spaces"]) == [[len(small_tokenizer(family))]]


def test_added_words_pass_through_the_normalizer():
    write_tokenizer("bert", do_lower_case=False)
    (theirs := their_tokenizer("m")).add_tokens(["NAÏVE", "Spaces"])
    theirs.save_pretrained("m")
    edit_json("m/tokenizer_config.json", do_lower_case=True)
    assert (
        Stored("m").tokenizer.encode(AWKWARD)
        == their_tokenizer("m")(AWKWARD, add_special_tokens=False).input_ids
    )


def test_truncation_and_padding_in_tokenizer_json_are_switched_off():
    write_tokenizer("modernbert")
    (core := Stored("m").tokenizer.core).enable_truncation(8)
    core.enable_padding(length=8)
    core.save("m/tokenizer.json")
    same_as_theirs()


def test_a_tokenizer_that_cannot_be_rebuilt_is_refused_by_name():
    write_tokenizer("bert", tokenizer_class="BertJapaneseTokenizer")
    small_tokenizer("bert").backend_tokenizer.model.save("m")
    Path("m/tokenizer.json").unlink()
    with pytest.raises(ModelError, match="BertJapaneseTokenizer needs one"):
        Stored("m").bundle()
