"""The manual's Python examples run, and their assertions hold."""

import re
from pathlib import Path

import pytest
import torch

import headway

DOCS = Path(__file__).parent.parent / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["blocks.md", "generating.md"])
def test_examples_run(page):
    assert any("assert" in example for example in examples(page))
    exec("\n".join(examples(page)), {})


@pytest.mark.hub
def test_the_int8_example_writes(capsys):
    exec(*examples("precision.md"), {})
    assert capsys.readouterr().out.startswith(" the")


@pytest.mark.hub
def test_the_attention_example_draws():
    exec(*examples("attention.md"), {})
    assert "cat" in Path("cat.html").read_text("utf-8")


@pytest.mark.hub
def test_the_loop_of_ones_own_teaches_bert():
    torch.manual_seed(0)
    exec(*examples("classifying.md"), names := {})
    found = headway.load("my-model").classify(names["texts"])
    assert [each.label for each in found] == ["yes", "no"]
