"""`--precision` through the interfaces: results, stale copies, threads and global state."""

import copy
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import pytest
import torch
from checkpoints import DECODERS, ENCODER_DECODERS, ENCODERS, write_checkpoint
from conftest import SENTENCES, command, reviews, same_weights
from safetensors.torch import load_file, save_file

import headway
from headway import ModelError, OptionError
from headway.api import load_briefly
from headway.engine import Inference, inference
from headway.kernels import cached
from headway.nn import Packed


@pytest.fixture
def as_if_large(monkeypatch):
    """Every job then goes to the engine, as on a real model."""
    for name in "_LARGE", "_LONG", "_SECONDS_TO_LOAD":
        monkeypatch.setattr(inference, name, 0)


def logits_of(model):
    network, tokens = model._bundle.network, Packed.of(model.tokenizer.encode(SENTENCES, True))
    with (job := Inference(network, model._runtime, 100)).active():
        source = tokens if network.config.is_encoder_decoder else None
        return network(tokens, source=source).logits, job.engine


@pytest.mark.parametrize("family", [*ENCODERS, *DECODERS, *ENCODER_DECODERS])
def test_every_family_runs_in_every_precision(family, tmp_path, as_if_large):
    head = "tag" if family in ENCODERS else "generate" if family in DECODERS else "translate"
    folder = write_checkpoint(tmp_path / "m", family, head)
    exact = headway.load(folder, precision="fp32")
    tokens = Packed.of(exact.tokenizer.encode(SENTENCES, True))
    expected = exact.network(tokens, source=tokens if head == "translate" else None).logits
    for precision, error in ("fp32", 1e-4), ("auto", 0.05), ("int8", 0.15):
        found, engine = logits_of(headway.load(folder, precision=precision))
        assert engine and (found - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("settings", [{}, {"beams": 3, "no_repeat_ngram": 2}, {"top_p": 0.9}])
def test_in_fp32_the_engine_writes_the_same_text(settings, tmp_path, monkeypatch):
    folder, found = write_checkpoint(tmp_path / "m", "t5", "translate"), []
    for threshold in 1e9, 0:
        monkeypatch.setattr(inference, "_LONG", threshold)
        monkeypatch.setattr(inference, "_SECONDS_TO_LOAD", threshold)
        model = headway.load(folder, precision="fp32")
        found.append(model.generate(SENTENCES * 30, max_new_tokens=40, seed=1, **settings))
        assert bool(inference._kept[model._bundle.network].engines) == (threshold == 0)
    assert found[0] == found[1]


@pytest.mark.parametrize("precision", ["fp32", "auto", "int8"])
def test_train_evaluate_train_evaluate_never_scores_old_weights(precision, classifier, as_if_large):
    model, rows = headway.load(classifier.folder, precision=precision), reviews(60, seed=5)
    texts, right = [x["text"] for x in rows], [model.labels.index(x["label"]) for x in rows]
    assert model.evaluate("classify", rows)["accuracy"] > 90
    network, right = model.network, torch.tensor(right)
    layers = network.encoder.layers  # only what the engine copies is trained
    for labels, low, high in (1 - right, 0, 10), (right, 90, 100):
        optimizer = torch.optim.Adam(layers.parameters(), 3e-3, fused=True)
        for _ in range(80):
            optimizer.zero_grad()
            network(model.tokenize(texts), labels=labels).loss.backward()
            optimizer.step()
        assert low <= model.evaluate("classify", rows)["accuracy"] <= high
    layers[0].self_attention.output.weight.data.mul_(-50)  # leaves no trace in its version
    assert model.evaluate("classify", rows)["accuracy"] < 90


def test_validation_during_training_sees_each_steps_weights(prose, as_if_large):
    options = {"layers": 1, "width": 32, "heads": 1, "steps": 40, "eval_every": 10, "quiet": True}
    model = headway.train("generate", prose, out="m", precision="fp32", **options)
    records = map(json.loads, (model.folder / "metrics.jsonl").read_text().splitlines())
    losses = [x["valid_loss"] for x in records if "valid_loss" in x]
    assert len(losses) == 4 and losses == sorted(set(losses), reverse=True)


@pytest.mark.parametrize("precision", ["fp32", "auto", "int8"])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_command_reads_bf16_weights_as_python_does(family, precision, tmp_path, as_if_large):
    folder = write_checkpoint(tmp_path / "m", family)
    weights = load_file(path := folder / "model.safetensors")
    save_file({name: x.bfloat16() for name, x in weights.items()}, path)
    brief = load_briefly(str(folder), "generate", {"precision": precision})
    expected = headway.load(folder, precision=precision).generate("The name", next_tokens=3)
    assert brief.generate("The name", next_tokens=3) == expected
    assert {x.dtype for x in brief._bundle.network.parameters()} == {torch.float32}


def test_scores_name_the_arithmetic_that_was_used(classifier):
    scores = headway.load(classifier.folder).evaluate("classify", reviews(5))
    assert scores["precision"] == "fp32"  # as the job is small


def test_hooks_are_still_called(classifier, as_if_large):
    model, calls = headway.load(classifier.folder), []
    model.network.encoder.layers[0].register_forward_hook(lambda *_: calls.append(1))
    model.classify("great")
    assert calls == [1]


def test_int8_holds_no_fp32_matrix_and_still_saves_the_original(model):
    small = headway.load(model.folder, precision="int8")
    matrices = [x for x in small._bundle.network.parameters() if x.dim() == 2]
    assert matrices and all(x.untyped_storage().nbytes() == 4 for x in matrices)
    small.save("copy")
    before = small.generate("The", temperature=0, max_new_tokens=5).text
    assert same_weights(headway.load("copy"), small) and same_weights(small, model)
    assert small.generate("The", temperature=0, max_new_tokens=5).text == before


def test_a_copy_of_an_int8_model_works_and_other_weights_are_not_taken_for_its_own(classifier):
    classifier.save("m")
    small = headway.load("m", precision="int8")
    assert copy.deepcopy(small).classify("great").score == pytest.approx(
        small.classify("great").score, abs=0.02
    )
    classifier.save("m", overwrite=True)
    with pytest.raises(ModelError, match="changed since it was loaded"):
        small.save("other")


def test_a_network_in_another_type_stays_off_the_engine(classifier, as_if_large):
    exact, small = (headway.load(classifier.folder, precision=x) for x in ("fp32", "int8"))
    for model in exact, small:
        model.network.double()
    assert exact.classify("great").label == classifier.classify("great").label
    with pytest.raises(OptionError, match="int8 needs"):
        small.classify("great")


def test_int8_on_the_command_line(model, prose):
    exact, small = (
        json.loads(
            command("eval", "generate", model.folder, prose, "--precision", x, "--json").stdout
        )
        for x in ("fp32", "int8")
    )
    assert small["precision"] == "int8" and small["loss"] != exact["loss"]
    assert small["perplexity"] == pytest.approx(exact["perplexity"], rel=0.02)
    with pytest.raises(OptionError, match="int8 is for using a model"):
        headway.train("generate", prose, precision="int8")


def test_several_threads_may_share_a_model(tmp_path):
    model = headway.load(write_checkpoint(tmp_path / "m", "t5", "translate"), precision="int8")

    def write(number):
        return model.generate(SENTENCES[number % 3], max_new_tokens=20, beams=1 + number % 2).text

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, range(24))) == list(map(write, range(24)))


def test_no_dropout_acts_in_a_call_and_each_module_keeps_its_mode(classifier):
    model = headway.load(classifier.folder, precision="fp32")
    expected = model.classify("the name of a class").score
    model.network.encoder.layers.train()
    modes = [module.training for module in model.network.modules()]
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(lambda _: model.classify("the name of a class").score, range(60)))
    assert found == {expected} and model.network.config.dropout
    assert [module.training for module in model.network.modules()] == modes


def test_the_engine_of_one_call_is_freed_without_the_garbage_collector(model, monkeypatch):
    def new_engine(*arguments):
        engines.add(engine := make(*arguments))
        return engine

    engines, make = WeakSet(), inference.new_engine
    (loaded := headway.load(model.folder, precision="int8")).network.eval()
    monkeypatch.setattr(inference, "new_engine", new_engine)
    gc.disable()
    try:
        assert loaded.generate("The", max_new_tokens=2).tokens == 2 and not engines
    finally:
        gc.enable()


def test_an_int8_model_may_be_saved_over_its_own_folder(model):
    loaded = headway.load(shutil.copytree(model.folder, "m"), precision="int8")
    loaded.save("m", overwrite=True)
    assert same_weights(loaded, model)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_told_what_to_do(classifier):
    def use():
        with pytest.raises(headway.HeadwayError, match="spawn"):
            model.classify("great")

    (model := headway.load(classifier.folder, precision="int8", threads=1)).classify("great")
    (child := multiprocessing.get_context("fork").Process(target=use, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_a_kernel_whose_cache_is_cut_short_is_compiled_again(tmp_path):
    (tmp_path / "own.py").write_text(
        "from headway.kernels.simd import kernel\n"
        "print(kernel(lambda n: sum([i for i in range(n)]))(4))"
    )
    for _ in range(2):
        command = [sys.executable, "-W", "ignore", "own.py"]
        assert subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": "c"}) == b"6\n"
        (cached,) = tmp_path.glob("c/*/*.nbc")
        os.truncate(cached, 100)


def test_ctrl_c_while_the_kernels_compile_ends_the_call_once_they_have(model, monkeypatch):
    def compile_through_a_press(arithmetic):
        signal.raise_signal(signal.SIGINT)
        compiled.append(arithmetic)
        return True

    compiled, handler = [], signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(inference, "_is_sound", compile_through_a_press)
    with pytest.raises(KeyboardInterrupt):
        headway.load(model.folder, precision="int8")
    assert compiled == ["int8"] and signal.getsignal(signal.SIGINT) is handler


def test_kernels_cached_in_a_folder_that_became_read_only_count_as_not_compiled(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(cached, "_HERE", tmp_path / "package")
    cached.mark_compiled("inference")
    assert cached.is_compiled("inference") and not (tmp_path / "user").exists()
    monkeypatch.setattr(os, "access", lambda path, mode: "package" not in path.parts)  # root too
    assert not cached.is_compiled("inference")
    cached.mark_compiled("inference")
    assert cached.is_compiled("inference") and any((tmp_path / "user/numba").iterdir())


def test_an_engine_goes_with_its_model(model):
    gc.collect()
    before = len(inference._kept)
    headway.load(model.folder, precision="int8").generate("The", max_new_tokens=3)
    gc.collect()
    assert len(inference._kept) == before


_GLOBAL_STATE = """
import gc, os, random, sys, warnings, numpy, torch
def state():
    return (
        dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(), gc.get_threshold(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(), random.getstate(), numpy.geterr(),
        torch.get_float32_matmul_precision(), (torch.tensor(1e-40) * 2).item(),
    )
before = state()
import headway
headway.load(sys.argv[1], precision="int8", threads=1).generate("The", max_new_tokens=3, seed=0)
assert state() == before
"""


def test_importing_and_using_headway_changes_no_global_setting(model):
    result = subprocess.run(
        [sys.executable, "-c", _GLOBAL_STATE, model.folder], capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
