"""The command, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SENTENCES

import headway

COMMAND = [sys.executable, "-m", "headway"]
SMALLEST = (
    "--unit line --style classic --tokenizer word --width 8 --heads 2 --layers 1 --ffn 16 "
    "--epochs 200 --log-every 20"
)


def run(words, *more, status=0, stdin=None):
    command = [*COMMAND, *words.split(), *map(str, more)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", input=stdin)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def test_the_smallest_case():
    Path("three.txt").write_text("\n".join(SENTENCES) + "\n")
    log = run(f"train generate three.txt {SMALLEST}").stderr
    lines = re.findall(r"^step (\d+)  loss (\S+)  \S+ tokens/s  .* left$", log, re.MULTILINE)
    assert [int(step) for step, _ in lines] == list(range(20, 201, 20))
    assert float(lines[-1][1]) < float(lines[0][1]) / 8
    assert "Nothing was held out" in log and "\x1b" not in log

    starts = [" ".join(sentence.split()[:2]) for sentence in SENTENCES]
    output = run("generate three-generate --json", *starts).stdout
    results = [json.loads(line) for line in output.splitlines()]
    assert [a + b["text"] for a, b in zip(starts, results, strict=True)] == SENTENCES
    assert results[0] == {"text": " sat on the mat.", "tokens": 5, "finish_reason": "stop"}
    assert run("generate three-generate --input -", stdin="The cat\nThe dog\n").stdout == (
        " sat on the mat.\n chased a red ball.\n"
    )
    odds = run("generate three-generate The --next-tokens 2").stdout
    assert sorted(re.findall(r"[345]\d\.\d\d%  '(\w+)'", odds)) == ["cat", "dog"]
    scores = json.loads(run("eval generate three-generate three.txt --json").stdout)
    assert (scores["examples"], scores["tokens"]) == (3, 23) and scores["perplexity"] < 1.4


def test_the_command_and_python_agree(model, prose):
    options = "--seed 5 --top-k 20 --max-new-tokens 30 --stop zzz --stop qqq --precision fp32"
    expected = model.generate("The class", seed=5, top_k=20, max_new_tokens=30)
    assert run(f"generate {options}", model.folder, "The class").stdout == expected.text + "\n"
    scores = json.loads(run("eval generate --json --precision fp32", model.folder, prose).stdout)
    assert scores == pytest.approx(model.evaluate("generate", prose))


def test_a_text_that_names_a_file_stays_text_and_gets_a_hint(model):
    Path("story.txt").write_text("The class")
    result = run("generate --seed 5 --max-new-tokens 9 --precision fp32", model.folder, "story.txt")
    assert result.stdout == model.generate("story.txt", seed=5, max_new_tokens=9).text + "\n"
    assert "pass --input story.txt" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate missing.txt", "no file or folder at missing.txt"),
        ("generate empty.txt", "empty.txt is empty"),
        ("generate blank.txt", "blank.txt is empty"),
        ("generate binary.txt", "binary.txt is a binary file"),
        ("generate rows.csv", "--format text"),
        ("generate good.txt --test missing.txt", "missing.txt"),
        ("generate good.txt --width 10 --heads 4", "width of 10 cannot be divided among 4 heads"),
        ("generate good.txt --width 12 --heads 4", "multiple of 8"),
        ("generate good.txt --width 16384 --layers 256", "memory"),
        ("generate good.txt --out taken", "taken already exists"),
        ("generate good.txt --out good.txt --overwrite", "not a folder"),
        ("generate good.txt --out good.txt/inside", "Cannot write"),
        ("generate good.txt --minutes 0", "--minutes must be above 0"),
        ("generate good.txt --device cuda:99", "not available"),
        ("juggle good.txt", "no task 'juggle'"),
    ],
)
def test_bad_input_gets_a_short_message_and_changes_nothing(arguments, message):
    files = {"empty.txt": b"", "blank.txt": b" \r\n", "binary.txt": bytes(range(256))}
    files |= {"rows.csv": b"a,b\n", "good.txt": b"Some text.", "taken/notes": b"mine"}
    Path("taken").mkdir()
    for name, content in files.items():
        Path(name).write_bytes(content)
    error = run(f"train {arguments}", status=2).stderr
    assert message in error and error.count("\n") == 1
    assert {path.name for path in Path().iterdir()} == {name.split("/")[0] for name in files}
    assert all(Path(name).read_bytes() == content for name, content in files.items())


def test_exit_handlers_run_and_nothing_is_taken_apart_after_them():
    script = (
        "import atexit, sys, headway.cli as cli, headway.cli.commands as commands\n"
        "class Loud:\n    def __del__(self, write=sys.stderr.write): write('taken apart')\n"
        "def app(prog_name):\n"
        "    atexit.register(print, 'tidied', file=sys.stderr); print('result'); sys.exit(7)\n"
        "commands.app, kept = app, Loud(); cli.main()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, "result\n", "tidied\n")


def test_a_failed_run_exits_with_1(prose):
    assert "diverged" in run("train generate --steps 30 --lr 100", prose, status=1).stderr


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_ctrl_c_saves_and_a_kill_loses_nothing(prose):
    options = "train generate --width 32 --layers 1 --steps 300 --batch-size 2 --dropout 0.1"
    run(options, prose, "--out", "unbroken")
    command = [*COMMAND, *options.split(), prose, "--out", "m", "--log-every", "20", "--resume"]
    stops = [(signal.SIGINT, 130, []), (signal.SIGTERM, 130, [])]
    for stop, status, more in [*stops, (signal.SIGKILL, -9, ["--save-every", "1"])]:
        with subprocess.Popen(command + more, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "tokens/s" in line)
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert headway.load("m").generate("The", max_new_tokens=3).tokens <= 3
    assert "Resuming from step" in run("train generate --out m --resume", prose).stderr
    assert (
        Path("m/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
    )


@pytest.mark.hub
def test_with_the_hub_the_demo_fine_tunes_a_classifier():
    output = run("demo --minutes 0.02").stdout
    assert re.search(r"positive \S+  What a wonderful.*\n  negative \S+  My flight", output)


def test_the_demo_trains_shows_samples_and_replaces_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    Path("demo-model").mkdir()
    output = run("demo --minutes 0.1").stdout
    assert "--- A class definition" in output and "headway generate demo-model-2" in output
    assert "That part is left out" in output and not list(Path().glob("*classifier*"))
    assert headway.load("demo-model-2").metrics["validation"]["tokens"] > 0


def test_help_does_not_import_torch_and_training_does_not_import_transformers():
    def imports(*words):
        command = [sys.executable, "-X", "importtime", "-m", "headway", *words]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return set(re.findall(r"\| +(\S+)$", log, re.MULTILINE))

    assert "torch" not in imports("train", "--help")
    Path("a.txt").write_text("Some text.")
    loaded = imports("train", "generate", "a.txt", "--steps", "1")
    assert "torch" in loaded and not {"transformers", "torch._dynamo", "numba"} & loaded
