"""The code in the README, the manual and the examples runs, and its assertions hold."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pandas
import pytest
import torch
import typer.main
from conftest import command

import headway
from headway.cli.commands import app
from headway.cli.demo import SAMPLE

ROOT = Path(__file__).parent.parent


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def online(*values):
    return pytest.param(*values, marks=pytest.mark.hub)


@pytest.mark.parametrize("page", ["blocks", "generating", online("attention")])
def test_examples_run(page):
    code = "\n".join(blocks(f"docs/{page}.md"))
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("end", [-2, online(None)])
def test_the_guide_runs_and_draws_its_pictures(end):
    exec("\n".join(blocks("docs/guide.md")[:end]), {})
    assert {path.name for path in Path().glob("*.png")} == {"positions.png", "causal.png"}


@pytest.mark.hub
def test_the_int8_example_writes(capsys):
    exec(*blocks("docs/precision.md"), {})
    assert capsys.readouterr().out.startswith(" the")


@pytest.mark.hub
def test_the_loop_of_ones_own_teaches_bert():
    torch.manual_seed(0)
    exec(*blocks("docs/classifying.md"), names := {})
    found = headway.load("my-model").classify(names["texts"])
    assert [each.label for each in found] == ["yes", "no"]


@pytest.mark.hub
def test_the_readme_runs(prose, capsys, monkeypatch):
    """On small files, with short budgets, and with a server that stops once it is ready."""
    shutil.copy(SAMPLE, "tweets.csv")
    shutil.copy(prose, "shakespeare.txt")
    pandas.DataFrame({"text": ["so good", "so bad"]}).to_excel("inbox.xlsx", index=False)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    shorter = {"train": ["--steps", 10], "serve": ["--port", 0]}
    for line in re.findall("^headway (.*)", "".join(blocks("README.md", "sh")), re.MULTILINE):
        verb, *words = shlex.split(line, comments=True)
        assert command(verb, *words, *shorter.get(verb, [])).output
    assert list(pandas.read_csv("labelled.csv").predicted_label) == ["positive", "negative"]
    exec(*blocks("README.md"), {})
    assert capsys.readouterr().out == "positive\n"


EXAMPLES = [
    ("encoder_from_blocks", "Padding changes nothing: True"),
    ("next_word", r"the dog chased a red ball \[END\]\nbirds sing each morning \[END\]"),
    online("fine_tune_bert", "What a joy: good"),
    online("tweet_sentiment", "lake: positive.*\n.*again: negative"),
    online("translate_with_gpt2", r"The child sings. -> Das Kind \w+\.\n"),
    online("summarize", "library"),
    online("answer_questions", r"finished\? 1889 .*\n.*Gustave Eiffel"),
]


@pytest.mark.parametrize("name, printed", EXAMPLES)
def test_an_example_script_prints_what_it_should(name, printed, capsys, monkeypatch):
    assert len(list(ROOT.glob("examples/*.py"))) == len(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert re.search(printed, capsys.readouterr().out)


def test_the_reference_has_every_command_and_option_and_no_other():
    page, commands = (ROOT / "docs/cli.md").read_text("utf-8"), typer.main.get_command(app).commands
    flags = {x for each in commands.values() for option in each.params for x in option.opts}
    assert all(f"headway {name}" in page or f"`{name}`" in page for name in commands)
    assert {*re.findall(r"--[a-z][a-z-]*", page)} - {"--help", "--version"} == {
        x for x in flags if x[0] == "-"
    }


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for name, anchor in re.findall(
            r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in {
                    re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
                }
