import gzip
import py_compile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway import DataError
from headway.data.batches import ScoringWindows, TrainingWindows
from headway.data.corpus import CorpusWriter
from headway.data.split import Split
from headway.data.text import MAX_LINE, Text
from headway.options import DataOptions
from headway.text.learn import learn_tokenizer

GERMAN = "Der Bär läuft über die Straße.\n\nEr sagt: „Grüß Gott“ – für 5 €.\nSchön, daß es grünt.\n"


def read(data, **options):
    if isinstance(data, bytes):
        Path("data.txt").write_bytes(data)
        data = "data.txt"
    return Text(data, DataOptions(**options))


def texts(source):
    return [piece.text for piece in source.pieces()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends_read_alike(encoding, newline):
    assert texts(read(GERMAN.replace("\n", newline).encode(encoding))) == [GERMAN]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accents_that_come_late_are_read(encoding):
    text = "Plain English words go here.\n" * 20_000 + "A café “at last”.\n"
    assert "".join(texts(read(text.encode(encoding)))) == text


def test_a_guessed_encoding_is_shown_by_its_first_accent():
    (note,) = read(GERMAN.encode("cp1252")).notes
    assert "as in 'Bär läuft über die Straße.'" in note and "--encoding" in note
    assert not read(GERMAN.encode()).notes


def test_a_wrong_encoding_is_refused_not_replaced():
    with pytest.raises(DataError, match="--encoding"):
        read(GERMAN.encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("text", [GERMAN, "Привет, мир. Как дела?\n"])
def test_utf8_with_a_damaged_byte_is_not_taken_for_another_encoding(text):
    with pytest.raises(DataError, match="damaged bytes"):
        read(text.encode() * 300 + b"\x92" + text.encode() * 300)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир. Сегодня хорошая погода, и мы идём гулять.\n", "cp1251"),
        ("今日は天気がいいので、公園に散歩に行きました。\n", "shift_jis"),
        ("今天天气很好，我们一起去公园散步吧。\n", "gb18030"),
    ],
)
def test_older_encodings_are_read(text, encoding):
    assert texts(read(text.encode(encoding) * 5)) == [text * 5]


def test_blank_lines_and_trailing_space_are_not_examples():
    source = read(b"one  \n\n \t\n  two\nthree", unit="line")
    assert (texts(source), source.examples) == (["one", "  two", "three"], 3)


def test_a_line_past_the_limit_is_refused():
    assert read(b"a" * MAX_LINE + b"\n", unit="line").examples == 1
    with pytest.raises(DataError, match="--unit file"):
        read(b"a" * (MAX_LINE + 1), unit="line")


def test_a_folder_gives_its_text_files_and_counts_the_others():
    files = {
        "b/two.py": b"two",
        "a.txt": b"one",
        "c.txt.gz": gzip.compress(b"three"),
        "empty.txt": b"",
        "logo.png": b"\x89PNG\r\n\x1a\n" + bytes(50),
        ".git/config": b"hidden",
        "model/headway.json": b"{}",
    }
    for name, content in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(content)
    source = read("in")
    assert texts(source) == ["one", "three", "two"]
    assert [each["row"] for each in source.skipped] == [str(Path("in/logo.png"))]


def test_compiled_files_beside_source_are_skipped():
    Path("in").mkdir()
    Path("in/a.txt").write_text("one")
    for number, source in enumerate(["", "x = 1", "def f(a):\n    return a"]):
        Path("module.py").write_text(source)
        py_compile.compile("module.py", f"in/{number}.pyc")
    source = read("in")
    assert texts(source) == ["one"] and len(source.skipped) == 3


def corpus_of(source, tokenizer, folder):
    writer = CorpusWriter(folder / "corpus", tokenizer, source.unit, for_training=False)
    for piece in source.pieces():
        writer.add(piece)
    return writer.finish()


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_streaming_gives_the_tokens_of_the_whole_text(kind, prose, tmp_path):
    text = prose.read_text(encoding="utf-8") * 15
    tokenizer = learn_tokenizer(kind, [text[:40_000]], 600, False)
    corpus = corpus_of(read(text.encode()), tokenizer, tmp_path)
    assert corpus.tokens.tolist() == [tokenizer.start_id, *tokenizer.encode([text])[0]]
    assert corpus.counts["bytes"] == len(text.encode())


def sides(source, fraction, seed=0, share=1.0):
    pieces = list(Split(source, fraction, seed).pieces(share))
    return [[piece.text for held, piece in pieces if held == side] for side in (False, True)]


def test_running_text_holds_out_its_tail(prose):
    train, valid = map("".join, sides(read(prose), 0.1))
    assert train + valid == prose.read_text(encoding="utf-8")
    assert len(valid) == pytest.approx(4000, abs=64)


def test_lines_split_by_seed_and_copies_stay_together():
    source = read([f"{word} {n}" for n in range(200) for word in ("line", "Line")])
    train, valid = sides(source, 0.2)
    assert (len(train), len(valid)) == (320, 80) and not {x.lower() for x in train} & set(valid)
    assert valid == sides(source, 0.2)[1] != sides(source, 0.2, seed=1)[1]
    assert list(map(len, sides(read(["a", "b", "c"]), 0.01))) == [2, 1]


def test_a_line_with_many_copies_stays_in_training():
    source = read(["again"] * 3000 + [f"line {n}" for n in range(30)])
    assert {len(sides(source, 0.1, seed)[1]) for seed in range(20)} == {3}


def test_a_share_is_spread_over_the_whole_text():
    source = read("".join(f"{n}\n" for n in range(500_000)).encode())
    train, valid = (
        [int(n) for n in "".join(side).split()] for side in sides(source, 0.02, share=0.1)
    )
    assert len(train) == pytest.approx(50_000, rel=0.3)
    assert train[0] < 100_000 and train[-1] > 400_000 and valid[-1] == 499_999


class CountingCorpus:
    """Each token is its own place, so a batch shows where it came from."""

    def __init__(self, targets):
        self.offsets = np.cumsum([0, *(n + 1 for n in targets)])
        self.tokens, self.sequences = np.arange(self.offsets[-1]), len(targets)
        self.all_targets = sorted(set(self.tokens) - set(self.offsets))

    def read(self, places):
        return self.tokens[places]


corpora = st.lists(st.integers(1, 400), min_size=1, max_size=9).map(CountingCorpus)


def checked_targets(windows, max_tokens, jitter=0.0):
    """(target, tokens before it in its window) for all that count."""
    found = []
    for batch in windows.batches(np.arange(len(windows)), max_tokens, jitter):
        counted, ids = batch.labels >= 0, batch.tokens.ids
        assert (batch.labels == ids + 1)[counted].all() and counted.sum() == batch.count
        assert batch.tokens.layout.longest <= windows.length
        assert not np.isin(ids[batch.tokens.positions > 0], windows.corpus.offsets).any()
        seen = batch.tokens.positions[counted] + 1
        found += zip(batch.labels[counted].tolist(), seen.tolist(), strict=True)
    return found


@given(corpora, st.integers(2, 70), st.sampled_from([1, 100, 4096]))
def test_scoring_counts_every_token_once_with_enough_context(corpus, length, max_tokens):
    found = checked_targets(ScoringWindows(corpus, length), max_tokens)
    assert [target for target, _ in found] == corpus.all_targets
    for target, seen in found:
        assert seen >= min(target - corpus.offsets[corpus.offsets < target][-1], length // 2)


def test_ragged_batches_come_in_few_sizes():
    windows = TrainingWindows(CountingCorpus(np.random.default_rng(0).integers(1, 40, 9000)), 64)
    steps = np.arange(9000).reshape(-1, 100)
    sizes = {len(batch.labels) for chosen in steps for batch in windows.batches(chosen, 2048)}
    assert len(sizes) < 12 and min(sizes) > 1024


@given(corpora, st.integers(2, 70), st.floats(0, 0.999))
def test_an_epoch_covers_every_token_and_no_window_crosses_a_boundary(corpus, length, jitter):
    found = checked_targets(TrainingWindows(corpus, length), 4096, jitter)
    assert sorted({target for target, _ in found}) == corpus.all_targets
