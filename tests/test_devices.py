"""Choosing a device, and the path that a GPU takes: on a stand-in and, with -m gpu, on CUDA."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import jobs
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import headway
from headway import OptionError, kernels
from headway.engine.graphs import Graphs
from headway.kernels import Layout, plain
from headway.options import RuntimeOptions
from headway.runtime import Runtime, device_for
from headway.training.passes import Passes


def near(value, tolerance):
    return json.loads(
        json.dumps(value), parse_float=lambda x: pytest.approx(float(x), abs=tolerance)
    )


@pytest.fixture
def machine(monkeypatch):
    def having(cards, mps=False, bf16=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bf16)
        monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: mps))

    return having


@pytest.mark.parametrize(
    "has, options, chosen",
    [
        ((2, True), {}, "cuda:0 bf16"),
        ((1, False, False), {"device": "auto"}, "cuda:0 fp32"),  # a T4
        ((2,), {"device": "cuda:1"}, "cuda:1 bf16"),
        ((0, True), {}, "mps:0 fp32"),
        ((0,), {"precision": "fp32"}, "cpu fp32"),
        ((2, True), {"precision": "int8"}, "cpu int8"),
    ],
)
def test_auto_takes_cuda_then_mps_then_the_cpu(machine, has, options, chosen):
    machine(*has)
    runtime = Runtime(RuntimeOptions(**options))
    assert f"{runtime.device} {runtime.arithmetic}" == chosen


def test_each_process_gets_its_own_card(machine, monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    machine(2)
    assert str(device_for(RuntimeOptions())) == "cuda:1"
    machine(0, mps=True)
    assert str(device_for(RuntimeOptions())) == "cpu"
    machine(1)
    with pytest.raises(OptionError, match="Each process needs a GPU"):
        device_for(RuntimeOptions())


def test_on_a_stand_in_every_task_gives_the_cpus_results_and_a_step_waits_once(zoo):
    bases, script = zoo["sorter"].parent, Path(__file__).with_name("simulated.py")
    result = subprocess.run([sys.executable, script, bases], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    waits, results = json.loads(result.stdout)
    for name in jobs.JOBS:
        assert len(waits[name]) == 1, waits[name]
        assert results[name] == near(jobs.train_and_use(name, bases, name), 0.02), name


@pytest.mark.gpu
@pytest.mark.parametrize("name", jobs.JOBS)
def test_cuda_gives_the_cpus_results(zoo, name):
    bases = zoo["sorter"].parent
    expected = jobs.train_and_use(name, bases, "cpu", device="cpu")
    assert jobs.train_and_use(name, bases, "cuda", device="cuda") == near(expected, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", jobs.JOBS)
def test_by_default_cuda_learns_as_in_fp32_and_no_pass_waits(zoo, name, monkeypatch):
    def run(self, *arguments, run=Passes.run):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Passes, "run", run)
    models = [jobs.train(name, zoo["sorter"].parent, x, precision=x) for x in ("fp32", "auto")]
    exact, usual = ([x["loss"] for x in each._bundle.history if "loss" in x] for each in models)
    assert usual == pytest.approx(exact, rel=0.05)
    assert next(models[1].network.parameters()).is_cuda


@pytest.mark.gpu
@pytest.mark.parametrize("causal, reach", [(False, None), (True, None), (False, 3), (True, 0)])
@pytest.mark.parametrize("d_k, kv_heads", [(8, 4), (24, 2), (64, 1), (128, 4), (10, 4)])
@pytest.mark.parametrize("lengths", [[1], [70, 70], [300, 1, 17, 128]])
def test_cudas_attention_and_its_gradients(causal, reach, d_k, kv_heads, lengths):
    def results(attend, device, dtype):
        leaf = projected.to(device, dtype).requires_grad_()
        q, k, v = leaf.split([4, kv_heads, kv_heads], dim=1)
        found = attend(q, k, v, layout, layout, causal, reach, 0.2)
        return found, *torch.autograd.grad(found, leaf, pull.to(found))

    layout, pull = Layout(lengths), torch.randn(sum(lengths), 4, d_k)
    projected = torch.randn(sum(lengths), 4 + 2 * kv_heads, d_k).bfloat16()
    found = results(kernels.packed_attention, "cuda", torch.bfloat16)
    for ours, exact in zip(
        found, results(plain.packed_attention, "cpu", torch.double), strict=True
    ):
        assert (ours.cpu() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size, smoothing", [(7, 0.0), (8192, 0.1), (50_257, 0.1)])
def test_tritons_loss_and_its_gradient(dtype, size, smoothing):
    pytest.importorskip("triton")
    from headway.kernels.triton_loss import cross_entropy

    padded = (torch.randn(300, size + 47) * 5 - 100).to("cuda", dtype)
    targets, before = torch.randint(size, [300], device="cuda"), padded.clone()
    targets[::7] = -100
    exact = padded[:, :size].double().requires_grad_()
    losses = F.cross_entropy(exact, targets, reduction="none").float()
    F.cross_entropy(exact, targets, reduction="sum", label_smoothing=smoothing).backward()
    assert_close(cross_entropy(padded[:, :size], targets, False, smoothing), losses)
    assert torch.equal(padded, before)
    assert_close(cross_entropy(padded[:, :size], targets, True, smoothing), losses)
    assert_close(padded, torch.cat([exact.grad.to(dtype), before[:, size:]], 1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["talker", "rewriter"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "repetition_penalty": 1.5},
        {"seed": 1, "top_k": 20, "top_p": 0.9},
        {"beams": 3, "no_repeat_ngram": 2},
    ],
)
def test_cuda_decodes_as_the_cpu_does_and_keeps_its_graphs(zoo, name, options, monkeypatch):
    def texts(model):
        lengths = {"min_new_tokens": 20, "max_new_tokens": 30}
        return [x.text for x in model.generate(jobs.TEXTS[:5], **lengths | options)]

    recordings, record = [], Graphs._record
    monkeypatch.setattr(Graphs, "_record", lambda *x: recordings.append(1) or record(*x))
    exact, model = (headway.load(zoo[name], device=x, precision="fp32") for x in ("cpu", "cuda"))
    assert texts(model) == texts(model) == (expected := texts(exact))
    assert (count := len(recordings))
    assert texts(model) == expected
    assert len(recordings) == count
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(texts, [model] * 8)) == [expected] * 8


@pytest.mark.gpu
def test_cuda_goes_on_when_its_memory_runs_out(prose, capsys):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1, 1e9 / total))
    try:
        shape = {"layers": 8, "width": 512, "context_length": 256, "tokenizer": "char"}
        headway.train("generate", prose, batch_size=128, steps=2, valid_fraction=0, **shape)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in capsys.readouterr().err
