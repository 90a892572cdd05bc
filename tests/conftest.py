import os
import random
from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import settings
from typer.testing import CliRunner

import headway
from headway.cli.commands import app

if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, as do the commands that it runs
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

SENTENCES = ["The cat sat on the mat.", "The dog chased a red ball.", "Birds sing in the morning."]
CPU_OF_2013 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
CPU_OF_2013 |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
SMALL = {"layers": 2, "width": 32, "heads": 2, "context_length": 32, "precision": "fp32"}


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # the other tests are of the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.backends.mps.is_available = cache(lambda: False)  # torch reads its __wrapped__


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    random.seed(0)
    monkeypatch.chdir(tmp_path)


@cache
def hub_failure():
    import huggingface_hub

    try:
        huggingface_hub.model_info("bert-base-uncased", timeout=10)
    except Exception as error:
        return f"the hub cannot be reached: {error}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and hub_failure():
        pytest.skip(hub_failure())
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU, and -m gpu")


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """40 kB of real English."""
    path = tmp_path_factory.mktemp("data") / "prose.txt"
    path.write_text(topics["specialnames"][:40_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def model(prose, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "prose"
    return headway.train("generate", prose, out=out, steps=150, quiet=True, **SMALL)


def reviews(count, seed=0):
    """Rows whose label follows from one word."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        label = draw.choice(["Positive", "Negative"])
        words = draw.choices(["the", "name", "of", "class", "method", "is", "an", "to"], k=5)
        words.insert(draw.randint(0, 5), "great" if label == "Positive" else "awful")
        rows.append({"text": " ".join(words), "label": label})
    return rows


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("bases") / "bert", "bert")


@pytest.fixture(scope="session")
def classifier(bert, tmp_path_factory):
    options = {"base": bert, "freeze": 0, "steps": 150, "precision": "fp32", "quiet": True}
    out = tmp_path_factory.mktemp("models") / "reviews"
    return headway.train("classify", reviews(300), out=out, **options)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from serving import write_zoo

    return write_zoo(tmp_path_factory.mktemp("zoo"))


def command(*words, stdin=None):
    """Run in this process, which spares the imports."""
    result = CliRunner().invoke(app, list(map(str, words)), input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def same_weights(first, second):
    pairs = zip(first.network.parameters(), second.network.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
