"""Two processes over gloo, against one."""

import json
import os
import socket
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import jobs
import numpy as np
import pandas
import pytest
import torch
from checkpoints import their_network
from conftest import reviews
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway import TrainingFailed
from headway.team import Team
from headway.training.loop import Trainer
from headway.training.spread import Objective, own_share

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def torchrun(*words):
    return subprocess.run(
        [*TORCHRUN, *map(str, words)], capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def bases(zoo):
    return zoo["sorter"].parent


@pytest.fixture(scope="module")
def pair(bases, tmp_path_factory):
    """The folder in which two processes have done every job."""
    with chdir(folder := tmp_path_factory.mktemp("pair")):
        step = Trainer.step
        crashing = patch.object(
            Trainer, "step", lambda self, lr: step(self, lr) if self.state.step < 4 else 1 / 0
        )
        with crashing, pytest.raises(ZeroDivisionError):
            jobs.train("averaged", bases, "from-one", save_every=3)
        result = torchrun(jobs.__file__, "all", bases)
        assert result.returncode == 0, result.stderr[-4000:]
    return folder


def log_of(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: x for name, x in line.items() if name != "seconds"} for line in lines]


def assert_same_run(first, second):
    assert log_of(first) == [pytest.approx(line, rel=1e-3, abs=1e-4) for line in log_of(second)]
    weights = [dict(headway.load(x).network.named_parameters()) for x in (first, second)]
    for name in (name for name, x in weights[0].items() if x.dim() > 1):
        # Adam magnifies the rounding in a gradient that should be zero, as in the keys' bias.
        bound = 5e-3 if name == "head.projection.weight" else 2e-5  # and so do the head's fits
        assert (weights[0][name] - weights[1][name]).abs().mean() < bound, name


@pytest.mark.parametrize("way", ["ddp", "shard"])
@pytest.mark.parametrize("name", jobs.JOBS)
def test_two_processes_get_the_gradients_weights_and_scores_of_one(pair, bases, name, way):
    with jobs.recording(2048) as expected:
        alone = jobs.train(name, bases, "alone")
    (steps, metrics, weights), other = (torch.load(pair / f"{name}-{way}-{n}.pt") for n in (0, 1))
    for ours, theirs in zip(steps[:2], expected, strict=False):  # zeroed outputs hide much at first
        del ours["tokens"], theirs["tokens"]
        largest = max(x.abs().max() for x in theirs.values())
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * largest)
    assert_same_run(pair / f"{name}-{way}", "alone")
    for split in "validation", "test":
        numbers = {k: x for k, x in alone.metrics[split].items() if isinstance(x, int | float)}
        assert {key: metrics[split][key] for key in numbers} == pytest.approx(numbers, rel=2e-3)
    assert metrics == other[1] and all(torch.equal(x, other[2][key]) for key, x in weights.items())


def test_the_folder_is_the_ordinary_one_and_the_work_is_even(pair):
    assert their_network(pair / "summarize-shard", "translate").config.model_type == "t5"
    assert (pair / "tag-ddp.report.html").exists() and not list(pair.glob("*.checkpoint"))
    assert log_of(pair / "bf16")[-2]["loss"] < log_of(pair / "bf16")[0]["loss"]
    for step in torch.load(pair / "averaged-ddp-0.pt")[0]:
        assert abs(step["tokens"][0] - step["tokens"][1]) <= 4


def test_a_time_budget_stops_both_at_the_same_step(pair):
    assert 1 <= int((pair / "timed-0").read_text()) == int((pair / "timed-1").read_text())


def test_runs_resume_after_ctrl_c_in_one_process_and_with_more_processes(pair):
    assert_same_run(pair / "interrupted", pair / "labels-ddp")
    assert_same_run(pair / "from-one", pair / "averaged-ddp")


def as_machines(*words, folders):
    """Two processes with no launcher to end one when the other fails."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, words)]
    processes = [
        subprocess.Popen(command, env=os.environ | job | {"RANK": str(rank)}, cwd=folder, **pipes)
        for rank, folder in enumerate(folders)
    ]
    try:
        return [(*each.communicate(timeout=200), each.returncode) for each in processes]
    finally:
        for each in processes:
            each.kill()


def test_a_killed_process_ends_the_job_which_one_process_resumes(pair, bases):
    (_, said, status), (*_, killed) = as_machines(jobs.__file__, "kill", bases, folders="..")
    assert (status, killed) == (1, -9) and "lost touch" in said
    jobs.train("averaged", bases, "killed", resume=True)
    assert_same_run("killed", pair / "averaged-ddp")


def test_torchrun_restarts_a_job_from_its_checkpoint(pair, bases):
    result = torchrun("--max-restarts", 1, jobs.__file__, "kill", bases)
    assert result.returncode == 0 and "Resuming from step 3" in result.stderr
    assert_same_run("killed", pair / "averaged-ddp")


def test_one_process_reads_prints_and_saves_and_the_other_needs_no_file():
    pandas.DataFrame(reviews(80)).to_csv("reviews.csv", index=False)
    Path("elsewhere").mkdir()
    words = "-m", "headway", "train", "classify", "reviews.csv", "--base", "scratch", "--steps", 3
    (scores, said, status), other = as_machines(*words, folders=[".", "elsewhere"])
    assert "accuracy" in scores and "2 x 1 CPU thread" in said and status == 0
    assert other == ("", "", 0) and not list(Path("elsewhere").iterdir())
    again = torchrun(*words)
    assert again.returncode and again.stderr.count("already holds a model") == 1


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(2, 5))
def test_shares_hold_each_example_once_and_differ_by_at_most_one(lengths, size):
    examples = type("Examples", (), {"lengths": staticmethod(np.array(lengths).__getitem__)})
    parts = [(x, 0.0) for x in np.array_split(np.arange(len(lengths)), 2) if len(x)]
    shares = [
        [n for x, _ in own_share(parts, examples, Team(rank, size)) for n in x]
        for rank in range(size)
    ]
    assert sorted(n for share in shares for n in share) == list(range(len(lengths)))
    assert np.ptp([sum(lengths[n] for n in share) for share in shares]) <= max(lengths)


@contextmanager
def memory_for(tokens, or_recomputed=0):
    def forward(self, batch, forward=Objective.forward):
        loss = forward(self, batch)
        recomputes = "forward" in vars(self.network.stacks[0].layers[0])
        if batch.size > max(tokens, recomputes * or_recomputed):
            loss.backward()  # as if it had failed with the gradients half made
            raise torch.OutOfMemoryError
        return loss

    with patch.object(Objective, "forward", forward):
        yield


@pytest.mark.parametrize("room", [(45, 0), (20, 45)])
def test_running_out_of_memory_splits_the_step_and_changes_nothing(bases, room):
    jobs.train("text", bases, "roomy")
    with memory_for(*room):
        jobs.train("text", bases, "tight")
    assert_same_run("tight", "roomy")
    with memory_for(5), pytest.raises(TrainingFailed, match="One example does not fit"):
        jobs.train("text", bases, "impossible")


def test_checkpointed_activations_give_the_same_weights_with_dropout(bases):
    for out, asked in ("plain", False), ("lean", True):
        jobs.train("summarize", bases, out, dropout=0.2, checkpoint_activations=asked)
    assert_same_run("lean", "plain")
