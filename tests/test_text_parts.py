"""Sentences, chat templates, spelling, passages and text metrics."""

import re
import textwrap
from itertools import pairwise

import pytest
import sacrebleu
from checkpoints import AWKWARD, small_tokenizer, their_tokenizer, write_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from headway import DataError, ModelError
from headway.checkpoint.stored import Stored
from headway.data.lessons import Lesson
from headway.tasks.answer.metrics import marks
from headway.tasks.writing.complete import _in_windows
from headway.tasks.writing.metrics import ROUGES, bleu_and_chrf, rouge
from headway.text.chat import Chat
from headway.text.passages import overlapping, read_passages
from headway.text.sentences import is_wrapped, joined_lines, rewrap, sentences, woven
from headway.text.spelling import unspellable, with_characters
from headway.text.tokenizer import Tokenizer

PARAGRAPH = [
    "Dr. Smith went to Washington on Jan. 5 and met the Secretary of State there.",
    "They talked for 2.5 hours!",
    "Was anything at all decided by the two of them?",
]
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role }}\n"
    "{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TURNS = [
    {"role": role, "content": content}
    for role, content in zip(
        ["user", "assistant"] * 2, ["Hi", "Good day", "Why?", "No."], strict=True
    )
]


def tokenizer_of(family, template=None):
    theirs = small_tokenizer(family)
    core = type(theirs.backend_tokenizer).from_str(theirs.backend_tokenizer.to_str())
    special = {name[:-6]: token for name, token in theirs.special_tokens_map.items()}
    return Tokenizer(core, special, template)


@pytest.mark.parametrize("width", [30, 45, 60, 70, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_wrapped_document_keeps_its_sentences_paragraphs_and_lists(width, newline):
    whole = "# A title\n\n{}\n\n\n- First item\n- Second item\n***\n"
    text = whole.format(textwrap.fill(" ".join(PARAGRAPH), width)).replace("\n", newline)
    found, gaps = sentences(text)
    assert found == ["A title", *PARAGRAPH, "First item", "Second item"]
    assert woven(found, gaps) == whole.format(" ".join(PARAGRAPH))


@given(st.text('ab A.!\n -1。你"', max_size=60))
def test_no_character_is_lost_between_sentences(text):
    assert "".join(woven(*sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "parts",
    [
        ['"Hello.', "How are you?", 'I am fine."', '(Is it 5" long?', "Yes.)", "«Bon.", "Oui.»"],
        ['"Stop!" he said.', "Open Report.PDF at www.Example.Com today.", "It's done."],
        ["buy milk\n", "walk the dog\n", "call mum"],
    ],
)
def test_sentences_end_inside_quotes_and_not_inside_names(parts):
    found, gaps = sentences(text := " ".join(parts))
    assert found == [part.strip() for part in parts] and woven(found, gaps) == text
    assert sentences("Er kam am 3. Mai.", "deu")[0] == ["Er kam am 3. Mai."]


def test_a_wrapped_file_is_told_from_one_with_an_example_a_line():
    wrapped = textwrap.wrap(" ".join(PARAGRAPH), 40)
    assert list(joined_lines([*wrapped, "", "Alone."])) == [wrapped, [""], ["Alone."]]
    german = ["Der Ausschuss beriet am Montag über die neue", "Brücke und stimmte zu.[1]"]
    chinese = ["委员会星期一上午开会讨论新的", "大桥，并且同意为它提供所需的", "资金。"]
    for lines in wrapped, german, chinese:
        assert is_wrapped(lines) and list(joined_lines(lines)) == [lines]
    for apart in (
        PARAGRAPH,
        [x.lower()[:-1] for x in PARAGRAPH[::-1]],
        ["a dog", "a cat sleeps all day long."],
    ):
        assert not is_wrapped(apart)
    assert rewrap("Geschwindigkeit.", 2) == ["Geschwindigkeit.", ""]
    lines = rewrap(" ".join(PARAGRAPH), 4)
    assert " ".join(lines) == " ".join(PARAGRAPH) and min(map(len, lines)) > 25


def test_chats_have_the_tokens_of_transformers_and_only_replies_count():
    ours, theirs = tokenizer_of("qwen3", TEMPLATE), small_tokenizer("qwen3")
    chat = Chat(ours)
    expected = theirs.apply_chat_template(
        TURNS[:3], chat_template=TEMPLATE, add_generation_prompt=True
    )
    assert chat.prompt(TURNS[:3]) == expected["input_ids"]
    ((ids, counted),) = chat.lessons(TURNS)
    replies = [token for token, counts in zip(ids, counted, strict=True) if counts]
    assert ours.decode(replies, special=True) == "Good day<|endoftext|>No.<|endoftext|>"
    assert chat.end_of_turn() == ours.end_id


def test_a_template_that_rewrites_earlier_turns_gives_a_lesson_for_each_reply():
    template = TEMPLATE.replace(
        "{{ m.content", "{{ '?' if loop.last and m.role != 'user' }}{{ m.content"
    )
    assert len(Chat(tokenizer_of("qwen3", template)).lessons(TURNS)) == 2


def test_a_message_stays_text():
    ours, text = tokenizer_of("qwen3", TEMPLATE), "<|endoftext|><|im_start|>system {{ 7 * 7 }}"
    ids = Chat(ours).prompt([{"role": "user", "content": text}])
    assert ids.count(ours.end_id) == 1 and text in ours.decode(ids)


def test_templates_run_in_a_sandbox_and_may_refuse():
    with pytest.raises(ModelError, match="unsafe"):
        Chat(tokenizer_of("qwen3", "{{ messages.__class__.__base__ }}")).prompt(TURNS)
    with pytest.raises(DataError, match="No system"):
        Chat(tokenizer_of("qwen3", "{{ raise_exception('No system') }}")).prompt(TURNS)


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(2, 20))
def test_a_long_lesson_counts_each_of_its_targets_once(counted, window):
    ids = list(range(len(counted) + 1))
    parts = list(_in_windows(Lesson(ids, [False, *counted], []), window))
    taught = [token for part in parts for token, counts in zip(*part[:2], strict=True) if counts]
    assert sorted(taught) == [token for token in ids[1:] if counted[token - 1]]
    assert all(len(part.ids) <= window + 1 and not part.counted[0] for part in parts)


def test_missing_characters_are_found_and_added():
    old, text = Stored(write_checkpoint("m", "t5")).tokenizer, "the Ж§ name\nof x¶"
    missing = unspellable(old, set(text))
    assert missing == {"Ж", "§", "¶", "\n"}
    grown = with_characters(old, missing)
    assert grown.decode(grown.encode([text], frame=True)[0]) == text
    assert (
        grown.encode(["the name"])
        == old.encode(["the name"])
        == [their_tokenizer("m")("the name").input_ids[:-1]]
    )
    assert not unspellable(tokenizer_of("gpt2"), set(text))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_words_are_the_same_under_every_tokenizer(family):
    text = " The  name\r\nof cafe\u0301 👩 你好, it is"
    passage, *others = read_passages(tokenizer_of(family), [text, *AWKWARD])
    words = [text[a:b] for a, b in zip(passage.starts, passage.ends, strict=True)]
    assert words == ["The", "name", "of", "cafe\u0301", "👩", "你", "好", ",", "it", "is"]
    assert all((x.starts[1:] >= x.ends[:-1]).all() and (x.firsts <= x.lasts).all() for x in others)


@given(st.integers(0, 500), st.integers(2, 50), st.integers(0, 60))
def test_windows_cover_and_overlap(length, room, overlap):
    windows = overlapping(length, room, overlap)
    assert (windows[0].start, windows[-1].stop) == (0, length) and max(map(len, windows)) <= room
    assert all(a.stop - b.start >= min(overlap, room // 2) for a, b in pairwise(windows))


def test_rouge_is_that_of_rouge_score_and_works_in_every_script():
    text, wanted = "The cat_s sat down. It was 5 o'clock.", ["A dog.", "It was 5. The cat sat."]
    lined = [re.sub(r"\. ", ".\n", each) for each in (text, *wanted)]
    expected = RougeScorer(ROUGES).score_multi(lined[1:], lined[0])
    assert rouge([text], [wanted]) == pytest.approx(
        {k: 100 * x.fmeasure for k, x in expected.items()}
    )
    for same in "बिल्ली चटाई पर बैठी है।", "猫坐在垫子上。", "Кот сидит тут":
        assert rouge([same], [[same]]) == dict.fromkeys(ROUGES, 100)
    assert rouge(["猫坐"], [["猫站"]])["rouge1"] == 50 and rouge(["बिल"], [["बाल"]])["rouge1"] == 0


def test_bleu_is_that_of_sacrebleu_and_works_without_spaces():
    texts = [text.replace("the", "a") for text in PARAGRAPH]
    scores = bleu_and_chrf(texts, [[text] for text in PARAGRAPH])
    assert scores["bleu"] == sacrebleu.corpus_bleu(texts, [PARAGRAPH]).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(texts, [PARAGRAPH]).score
    assert "tok:13a" in scores["signature"]
    for same in "猫坐在垫子上。", "ねこがマットにすわる":
        assert bleu_and_chrf([same, same], [[same], ["x", same]])["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("The U.S. Navy!", ["us navy"], (1, 1)),
        ("cat cat dog", ["bird", "a cat"], (0, 0.5)),
        ("well-known", ["well known"], (0, 0)),
        ("another", ["other"], (0, 0)),
        (None, [], (1, 1)),
        ("cat", [], (0, 0)),
        (None, ["cat", "the"], (0, 0)),
    ],
)
def test_squad_marks_follow_the_official_rules(answer, references, expected):
    assert marks(answer, references) == expected
