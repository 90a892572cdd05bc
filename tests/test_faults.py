"""Nothing is lost when things go wrong, and odd input gets a result or a clear refusal."""

import cProfile
import errno
import gzip
import json
import os
import pstats
import re
import shutil
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
import torch
from checkpoints import edit_json
from conftest import SMALL, command, reviews
from hypothesis import given, settings
from hypothesis import strategies as st

import headway
from headway import HeadwayError, ModelError, OptionError, TrainingFailed
from headway.checkpoint import files
from headway.options import USE
from headway.tasks.results import fields_of
from headway.training.loop import Trainer

TESTS = Path(__file__).parent
ABLE = {
    "classify": "sorter",
    "generate": "talker",
    "translate": "rewriter",
    "summarize": "rewriter",
}
ABLE |= {"answer": "finder", "tag": "tagger", "embed": "sorter"}
posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork and resource limits")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@posix
def test_twenty_kills_at_random_moments_change_no_bit(prose):
    Path("a.txt").write_text(prose.read_text("utf-8")[:6000], "utf-8")
    subprocess.run([sys.executable, TESTS / "killing.py", "a.txt"], check=True, timeout=500)
    folders = [path for path in Path().glob("run-*") if path.is_dir()]
    weights = {files.current(path, "model.safetensors").read_bytes() for path in folders}
    assert weights == {Path("unbroken/model.safetensors").read_bytes()}


def test_what_a_kill_left_of_a_save_is_removed(prose):
    Path("m.checkpoint").mkdir()
    for name in "headway.txt", ".tmpUo7J4L":
        Path("m.checkpoint", name).touch()
    headway.train("generate", prose, out="m", steps=2, resume=True, quiet=True, **SMALL)
    assert not Path("m.checkpoint").exists()


def test_a_disk_that_fills_at_any_write_leaves_the_earlier_model_whole(model, prose, monkeypatch):
    shutil.copytree(model.folder, "m")
    before, flush, failures = contents("m"), files.flush, 0
    options = {"out": "m", "overwrite": True, "steps": 4, "save_every": 2, "quiet": True, **SMALL}
    while True:
        left = iter(range(failures))

        def filling(path, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            flush(path)

        monkeypatch.setattr(files, "flush", filling)
        try:
            headway.train("generate", prose, **options)
            break
        except (ModelError, TrainingFailed) as error:
            assert "No space left" in str(error) and contents("m") == before
        failures += 2
    assert failures > 10 and contents("m") != before


def test_what_can_be_known_early_stops_the_run_before_its_first_step(prose, monkeypatch):
    monkeypatch.setattr("headway.training.loop.Trainer.step", None)
    Path("file").touch()
    with pytest.raises(ModelError, match="Cannot write"):
        headway.train("generate", prose, out="file/m", **SMALL)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Cannot write to locked"):
        Path("locked").mkdir()
        patch.setattr(os, "access", lambda *_: False)  # root may write anywhere
        headway.train("generate", prose, out="locked", **SMALL)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match=r"has 0\.0 MB free"):
        headway.train("generate", prose, **SMALL)


def test_output_is_never_one_of_the_inputs(classifier):
    Path("a.csv").write_text(text := "My posts\ntext\ngreat\n")
    Path("link.csv").symlink_to("a.csv")
    Path("b.csv").write_text("Positive\n")
    for output in "a.csv", "link.csv":
        with pytest.raises(OptionError, match="is the input"):
            classifier.predict("classify", "a.csv", output=output, overwrite=True)
    with pytest.raises(OptionError, match="is the input"):
        classifier.evaluate("classify", "a.csv", target="b.csv", output="b.csv", overwrite=True)
    with pytest.raises(OptionError, match="is the input"):
        classifier.predict("classify", ".", output="b.csv", overwrite=True)
    shutil.copy("a.csv", "a.html")
    with pytest.raises(OptionError, match="is the input"):
        classifier.evaluate("classify", "a.html", report="a.html", overwrite=True)
    with Path("a.csv").open() as file:
        ended = _run("classify", classifier.folder, "--input", "-", *_REPLACING, stdin=file)
    assert ended.returncode == 2 and "is the input" in ended.stderr
    assert Path("a.csv").read_text() == text


_REPLACING = "--output", "a.csv", "--overwrite"


def _run(*words, **streams):
    command = [sys.executable, "-m", "headway", *words]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_standard_output_that_fails_gets_one_line_and_costs_no_file(classifier):
    with Path("/dev/full").open("w") as full:
        ended = _run("classify", classifier.folder, "great", stdout=full)
    assert ended.returncode == 1 and re.fullmatch("headway: .*No space.*\n", ended.stderr)
    os.close((pipe := os.pipe())[0])
    _run("classify", classifier.folder, *["great"] * 300, "--json", *_REPLACING, stdout=pipe[1])
    os.close(pipe[1])
    assert len(Path("a.csv").read_text().splitlines()) == 301


@pytest.mark.parametrize("task", ["generate", "embed", "classify"])
def test_a_blank_row_gets_no_invented_result(zoo, task):
    Path("a.csv").write_text("id,text\n1,Hello\n,\n2, \n3,Hi\n")
    options = {"max_new_tokens": 2} if task == "generate" else {}
    results = headway.load(zoo[ABLE[task]], quiet=True).predict(task, "a.csv", **options)
    assert [bool(each.error) for each in results] == [False, True, True, False]


def test_a_command_with_no_usable_input_fails(classifier):
    with pytest.raises(HeadwayError, match="No input could be used: the text is blank"):
        command("classify", classifier.folder, " ")
    with pytest.raises(OptionError, match="valid Unicode"):
        command("embed", classifier.folder, "a", "--prefix", "\udcff")


@pytest.mark.parametrize("key", ["labels", "data"])
def test_a_folder_with_settings_that_are_not_whole_is_refused(classifier, key):
    info = json.loads(
        (path := shutil.copytree(classifier.folder, Path("m")) / "headway.json").read_text()
    )
    del info[key]
    path.write_text(json.dumps(info))
    with pytest.raises(ModelError, match=key):
        headway.load("m")


@pytest.mark.parametrize("damage", ["task", "data", "run.json", "request", "tokens", "state"])
def test_a_run_is_not_resumed_as_another_task_or_from_a_part_of_it(damage, monkeypatch):
    def interrupt(trainer):
        save(trainer)
        raise KeyboardInterrupt

    rows, save = [{"text": x["text"], "target": x["label"]} for x in reviews(20)], Trainer.save
    options = {"base": "scratch", "steps": 3, "save_every": 1, "out": "m", "quiet": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save", interrupt)
        headway.train("translate", rows, layers=1, width=32, heads=2, **options)
    if damage == "data":
        shutil.rmtree("m.checkpoint/data")
    elif damage == "run.json":
        Path("m.checkpoint/run.json").unlink()
    elif damage == "request":
        edit_json(Path("m.checkpoint/run.json"), request={})
    elif damage == "tokens":
        zero_the_end(max(Path("m.checkpoint/data").iterdir(), key=lambda x: x.stat().st_size))
    elif damage == "state":
        zero_the_end(Path("m.checkpoint/state.safetensors"))
    task, said = (
        ("summarize", r"task \(was translate") if damage == "task" else ("translate", "damaged")
    )
    with pytest.raises(HeadwayError, match=said):
        headway.train(task, rows, resume=True, **options)


@pytest.mark.parametrize("precision", ["fp32", "auto", "int8"])
def test_weights_that_were_damaged_in_place_are_refused(classifier, precision):
    classifier.save("m")
    zero_the_end(Path("m/model.safetensors"))
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        headway.load("m", precision=precision).classify("good")


STORED = sorted((TESTS / "stored").glob("*/*/headway.json"))


def test_every_format_version_has_a_stored_folder():
    versions = {json.loads(path.read_text())["format_version"] for path in STORED}
    assert versions == set(range(1, headway.checkpoint.folder.FORMAT_VERSION + 1))


@pytest.mark.parametrize("folder", [path.parent for path in STORED], ids=lambda x: x.name)
def test_a_stored_folder_predicts_as_it_did(folder):
    text = folder.with_suffix(".json").read_text("utf-8")
    case = json.loads(text, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))
    found = getattr(headway.load(folder, precision="fp32"), case["task"])(
        case["inputs"], **case["options"]
    )
    assert list(map(fields_of, found)) == case["results"]


def use(zoo, task, text):
    model = headway.load(zoo[ABLE[task]], precision="fp32", quiet=True)
    if task == "answer":
        return model.answer("Which?", context=text)
    return getattr(model, task)(
        text, **{"max_new_tokens": 2} if hasattr(USE[task], "beams") else {}
    )


@pytest.mark.parametrize("task", USE)
@pytest.mark.parametrize("kind", [object, "str", "string"])  # whose gaps are None, NaN and NA
def test_an_empty_cell_of_a_column_gets_only_an_error(zoo, task, kind):
    column = pandas.Series(["good", None, "bad name"], dtype=kind)
    model = headway.load(zoo[ABLE[task]], precision="fp32", quiet=True)
    options = {"context": "The name is good."} if task == "answer" else {}
    options |= {"max_new_tokens": 2} if hasattr(USE[task], "beams") else {}
    first, gap, last = map(fields_of, getattr(model, task)(column, **options))
    assert gap == {"error": "the text is blank"} and "error" not in first | last


@pytest.mark.parametrize("task", sorted(USE.keys() - {"generate"}))
def test_none_among_dicts_gets_only_an_error(zoo, task):
    model = headway.load(zoo[ABLE[task]], precision="fp32", quiet=True)
    item = {"question": "Which?", "context": "This one."} if task == "answer" else {"text": "good"}
    options = {"max_new_tokens": 2} if hasattr(USE[task], "beams") else {}
    found = getattr(model, task)([None, item, None], **options)
    assert [each.error for each in found] == ["the text is blank", None, "the text is blank"]


@pytest.mark.parametrize("task", ["tag", "translate", "summarize", "generate"])
def test_a_dict_whose_text_is_none_gets_only_an_error(zoo, task):
    model = headway.load(zoo[ABLE[task]], precision="fp32", quiet=True)
    options = {"max_new_tokens": 2} if hasattr(USE[task], "beams") else {}
    found = getattr(model, task)([{"text": None}, {"text": "good"}], **options)
    assert [bool(each.error) for each in found] == [True, False]


def test_a_list_may_hold_translations_as_the_hub_nests_them(zoo):
    model = headway.load(zoo[ABLE["translate"]], precision="fp32", quiet=True)
    items = [{"translation": {"de": "gut", "en": "good name"}}]
    options = {"source_lang": "en", "max_new_tokens": 2}
    assert model.translate(items, **options) == model.translate(["good name"], **options)


def test_a_dict_whose_text_is_none_gets_no_vector(classifier):
    found = classifier.embed([{"note": "", "text": None}, {"note": None, "text": ""}])
    assert [each.error for each in found] == ["the text is blank", None]


def test_a_malformed_item_after_none_is_named_by_its_own_number(classifier):
    with pytest.raises(headway.DataError, match="Item 2 "):
        classifier.classify([None, {"words": "good"}])
    with pytest.raises(headway.DataError, match="Item 1 "):
        classifier.tokenize([None, {"text": "good"}])


@pytest.mark.parametrize("task", USE)
@pytest.mark.parametrize(
    "text", ["", " \n\t", "👩‍👩‍👧🙂", "שלום עולם. \u202bمرحبا\u202c", "\u200b\0"]
)
def test_odd_text_gets_a_result_and_only_blank_text_a_refusal(zoo, task, text):
    try:
        found = fields_of(use(zoo, task, text))
    except HeadwayError as error:
        assert not text.strip() and ("blank" in str(error) or "empty" in str(error))
        return
    json.dumps(found, allow_nan=False)
    for span in [found] * bool(found.get("answer")) + found.get("entities", []):
        assert text[span["start"] : span["end"]] == span.get("answer", span.get("text"))


def test_a_long_prompt_takes_no_memory_in_the_square_of_its_length(zoo):
    with torch.profiler.profile(profile_memory=True) as profile:
        use(zoo, "generate", "a " * 4000)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4000**2


def cost_of(work):
    """Counts stand in for time, which varies: Python's calls, and the bytes that torch fills."""
    with torch.profiler.profile(profile_memory=True) as tensors, cProfile.Profile() as calls:
        tracemalloc.start()
        work()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    sizes = [max(event.self_cpu_memory_usage, 0) for event in tensors.events()]
    return pstats.Stats(calls).total_calls, sum(sizes), peak + max(sizes)


@pytest.mark.parametrize("task", USE)
@pytest.mark.parametrize("grows", ["text", "list"])
def test_ten_times_the_input_costs_about_ten_times_as_much(zoo, model, prose, task, grows):
    loaded = headway.load(
        (zoo | {"talker": model.folder})[ABLE[task]], precision="fp32", quiet=True
    )
    options, text = {"max_new_tokens": 2} if hasattr(USE[task], "beams") else {}, prose.read_text()

    def work(times):
        texts = (
            [f"{n} {text[:99]}" for n in range(9 * times)]
            if grows == "list"
            else [text[:999] * times]
        )
        asked = [{"question": "Which?", "context": each} for each in texts]
        results = getattr(loaded, task)(asked if task == "answer" else texts, **options)
        assert not any(result.error for result in results)

    work(1)
    usual, tenfold = cost_of(partial(work, 1)), cost_of(partial(work, 10))
    assert all(more < 15 * less for less, more in zip(usual, tenfold, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("task", USE)
def test_ten_megabytes_get_a_result(zoo, model, prose, task):
    zoo, text = zoo | {"talker": model.folder}, prose.read_text("utf-8")  # for its short context
    assert not use(zoo, task, (text * 251)[:10_000_000]).error


_UNDER_A_CAP = """
import resource, sys, headway.api
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 1_500_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in sys.argv[1:]:
    try:
        headway.check("classify", name) if "." in name else headway.load(name)
    except headway.HeadwayError as error:
        print(name, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_input_past_a_limit_is_refused_under_a_memory_cap(bert):
    member = gzip.compress(b"a,b\n" * (1 << 22))
    Path("bomb.csv.gz").write_bytes(member * 200)  # 3 GB
    Path("deep.json").write_text("[" * 1_000_000)
    Path("wide.csv").write_text("text,label" + ",x" * 100_000 + "\n" + "a,b" + ",1" * 100_000)
    Path("cell.csv").write_text("text,label\n" + "a" * 10_000_001 + ",b\n")
    sizes = {"vocab_size": 10**12, "num_hidden_layers": 10**6, "max_position_embeddings": 10**11}
    for key, value in sizes.items():
        edit_json(Path(shutil.copytree(bert, key), "config.json"), **{key: value})
    names = ["bomb.csv.gz", "deep.json", "wide.csv", "cell.csv", *sizes]
    command = [sys.executable, "-c", _UNDER_A_CAP, *names]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.splitlines()
    causes = "unpack", "nest", "16,384", "10,000,000", "at most", "1,024", "16,777,216"
    assert [line for line, cause in zip(lines, causes, strict=True) if cause not in line] == []


_ASKED = {"question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}
_TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
_SEEDS = {
    "a.conll": ("tag", "-DOCSTART- O\n\nAda B-PER\nLee I-PER\nsang O\n\nin O\nRome B-LOC\n"),
    "b.jsonl": ("tag", '{"text": "Ada sang", "spans": [[0, 3, "PER"]]}'),
    "b.json": ("tag", '[{"tokens": ["Ada", "sang"], "tags": ["B-PER", "O"]}]'),
    "c.json": (
        "answer",
        json.dumps({"data": [{"paragraphs": [{"context": "Ada", "qas": [_ASKED]}]}]}),
    ),
    "d.csv": ("answer", 'question,context,answer,answer_start\nWho?,"Ada, she sang",Ada,0\n'),
    "e.jsonl": ("generate", json.dumps({"messages": _TURNS})),
    "f.jsonl": ("translate", '{"translation": {"en": "a dog", "de": "ein Hund"}}\n' * 2),
    "g.tsv": ("summarize", 'document\tsummary\nA long text.\t["short", "brief"]\n'),
    "h.csv": ("classify", "text;label\n" + "".join(f"{x['text']};1,5|[2]\n" for x in reviews(2))),
}
_PIECES = [
    *'{}[]",:;|\t\n\r -\\0',
    "",
    "null",
    "true",
    "-1",
    "1e999",
    "9" * 30,
    "[]",
    "{}",
    '""',
    "\\ud800",
    "B-",
    "\0",
]


@settings(max_examples=600)
@given(st.sampled_from(list(_SEEDS)), st.data())
def test_a_mangled_file_is_read_or_refused(name, data):
    task, text = _SEEDS[name]
    tokens = re.findall(r'"[^"]*"|\w+|.|\n', text)
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, len(tokens) - 1))
        tokens[place : place + data.draw(st.integers(0, 2))] = [data.draw(st.sampled_from(_PIECES))]
    Path(name).write_text("".join(tokens), "utf-8")
    try:
        assert headway.check(task, name)["examples"] > 0
    except HeadwayError as error:
        assert str(error).endswith((".", "?"))
