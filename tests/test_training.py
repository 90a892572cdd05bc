import json
import math
import signal
from pathlib import Path

import pytest
import torch
from conftest import SENTENCES, SMALL, same_weights
from torch.testing import assert_close

import headway
from headway.config import STYLES
from headway.data.text import Text
from headway.nn import TransformerLanguageModel
from headway.options import DataOptions, TrainOptions
from headway.runtime import Runtime
from headway.tasks import sizing
from headway.training import loop, schedule
from headway.training.checkpoints import Checkpoint
from headway.training.optimizers import Optimizer, orthogonalize


def train(data, **options):
    return headway.train("generate", data, **{"quiet": True, "out": "m", **SMALL, **options})


def info(folder="m"):
    return json.loads(Path(folder, "headway.json").read_text())


def history(key, folder="m"):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[key] for record in records if key in record}


@pytest.fixture
def at_step(monkeypatch):
    """Arranges for something to happen once, before a step."""

    def arrange(step, action):
        original, actions = loop.Trainer.step, [action]

        def patched(trainer, lr):
            if trainer.state.step == step and actions:
                actions.pop()(trainer)
            return original(trainer, lr)

        monkeypatch.setattr(loop.Trainer, "step", patched)

    return arrange


def press_ctrl_c(trainer):
    signal.raise_signal(signal.SIGINT)


def crash(trainer):
    raise SystemError


@pytest.mark.parametrize(
    ("kind", "oracle"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_adam_equals_torchs(kind, oracle):
    ours, theirs = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    theirs.load_state_dict(ours.state_dict())
    groups = [
        {"params": theirs.weight, "weight_decay": 0.3},
        {"params": theirs.bias, "weight_decay": 0},
    ]
    expected, optimizer = (
        oracle(groups, 0.1, (0.9, 0.95)),
        Optimizer(ours, kind, 0.3, torch.float32),
    )
    for x in torch.randn(4, 5, 4):
        expected.zero_grad()
        (ours(x).square().sum() + theirs(x).square().sum()).backward()
        optimizer.step(0.1)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        expected.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_sparse_gradients_move_only_their_rows_and_as_dense_ones_would():
    tables = [torch.nn.Embedding(9, 16, sparse=sparse) for sparse in (True, False)]
    start = tables[0].weight.detach().clone()
    for table in tables:
        table.weight.data.copy_(start)
        optimizer = Optimizer(table, "adamw", 0.1, torch.float32)
        for _ in range(3):
            table(torch.tensor([4, 1, 4])).square().sum().backward()
            optimizer.step(0.1)
    assert_close(tables[0].weight[[1, 4]], tables[1].weight[[1, 4]])
    assert (tables[0].weight != start).any(1).nonzero().flatten().tolist() == [1, 4]


def test_working_copies_train_as_conversion_in_every_pass_does():
    tokens, weights = torch.randint(20, (4, 9)), []
    for passes in 1, 100:
        torch.manual_seed(0)
        network = TransformerLanguageModel(20, 32, 2, 1, 64, bias=False)
        optimizer = Optimizer(network, "adamw", 0.1, torch.bfloat16)
        with optimizer.working_copies(passes):
            assert (torch.bfloat16 in {w.dtype for w in network.parameters()}) == (passes == 1)
            for _ in range(3):
                with torch.autocast("cpu", torch.bfloat16):
                    network(tokens).square().mean().backward()
                optimizer.step(0.01)
        weights.append(network.state_dict())
    assert_close(*weights)


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalize_keeps_directions_and_evens_out_their_sizes(shape, dtype):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrices = u * torch.logspace(-2, 0, 16) @ v
    sizes = u.mT @ orthogonalize(matrices.to(dtype)).float() @ v.mT
    diagonal = sizes.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.35 and diagonal.max() < 1.65
    assert (sizes - diagonal.diag_embed()).abs().max() < (1e-3 if dtype == torch.float32 else 0.3)


def test_muon_takes_queries_keys_and_values_apart_and_leaves_embeddings_to_adam():
    network = TransformerLanguageModel(20, 8, 2, 1, 16, **STYLES["modern"])
    qkv = network.decoder.layers[0].self_attention.qkv.weight
    before, optimizer = qkv.detach().clone(), Optimizer(network, "muon", 0.0, torch.float32)
    qkv.grad = (grad := torch.randn(8, 8)).repeat(3, 1) * torch.tensor(
        [1, 50, 0.01]
    ).repeat_interleave(8)[:, None]
    optimizer.step(0.01)
    assert_close(before - qkv, 0.04 * orthogonalize(grad[None])[0].repeat(3, 1), atol=1e-5, rtol=0)
    assert optimizer.adam_groups[True, 1] == ["decoder.embedding.weight", "head.weight"]


@pytest.mark.parametrize("style", ["classic", "modern"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_both_styles_learn_with_both_optimizers(prose, style, optimizer):
    model = train(prose, style=style, optimizer=optimizer, steps=100)
    assert model.metrics["validation"]["loss"] < 0.8 * math.log(len(model.tokenizer))


@pytest.mark.parametrize("unit", ["line", "file"])
def test_three_sentences_need_no_options(unit):
    Path("three.txt").write_text("\n".join(SENTENCES))
    model = headway.train("generate", "three.txt", unit=unit, quiet=True)
    assert model.generate("The dog").text.startswith(" chased a red ball.")


def test_splitting_a_step_into_passes_changes_nothing(prose, monkeypatch):
    options = {"unit": "line", "steps": 4, "batch_size": 40, "log_every": 1, "optimizer": "adamw"}
    train(prose, out="whole", **options)
    original = Runtime.__init__

    def with_little_memory(runtime, *arguments):
        original(runtime, *arguments)
        runtime.tokens_at_once = 50

    monkeypatch.setattr(Runtime, "__init__", with_little_memory)
    train(prose, out="split", **options)
    assert history("loss", "split") == pytest.approx(history("loss", "whole"), rel=1e-5)


def test_the_best_weights_are_kept_and_patience_stops_the_run():
    other = ["Nine zebras vote, quickly!"]
    model = train(SENTENCES, valid=other, test=other, steps=400, eval_every=5, patience=3)
    losses = history("valid_loss")
    best = min(losses, key=losses.get)
    assert (info()["outcome"], info()["kept_step"], info()["steps"]) == (
        "stopped early",
        best,
        best + 15,
    )
    assert model.metrics["test"]["loss"] == pytest.approx(losses[best])
    assert headway.load("m", precision="fp32").evaluate("generate", other)["loss"] == pytest.approx(
        losses[best]
    )


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    ("stop", "error"), [(press_ctrl_c, KeyboardInterrupt), (crash, SystemError)]
)
def test_a_resumed_run_equals_an_unbroken_one(prose, at_step, monkeypatch, stop, error, tuned):
    monkeypatch.setattr(Runtime, "repays_tuning", lambda *arguments: tuned)
    options = {
        "epochs": 4.5,
        "batch_size": 32,
        "dropout": 0.1,
        "eval_every": 7,
        "save_every": 10,
        "heads": 1,
    }
    unbroken = train(prose, out="unbroken", **options)
    at_step(24, stop)
    with pytest.raises(error):
        train(prose, **options)
    with pytest.raises(headway.ModelError, match="--resume"):
        train(prose, **options)
    resumed = headway.train("generate", prose, out="m", resume=True, quiet=True)
    assert same_weights(resumed, unbroken) and info() == info("unbroken")
    assert history("loss") == history("loss", "unbroken") and info()["recipe"]["averaging"]
    assert not Path("m.checkpoint").exists()


def test_resuming_names_what_changed(at_step):
    at_step(3, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(SENTENCES, steps=9)
    assert info()["outcome"] == "interrupted"
    with pytest.raises(headway.OptionError, match=r"the train data, --steps \(was 9\), --lr"):
        train(SENTENCES[:2], steps=10, lr=0.1, resume=True)
    with pytest.raises(headway.OptionError, match="at least 259"):
        train(SENTENCES, vocab_size=10, overwrite=True)
    train(SENTENCES, resume=True)
    assert info()["steps"] == 9


def test_resume_starts_afresh_and_leaves_a_finished_model_alone():
    first = train(SENTENCES, steps=3, resume=True)
    written = Path("m/model.safetensors").stat().st_mtime_ns
    assert same_weights(train(SENTENCES, resume=True), first)
    assert Path("m/model.safetensors").stat().st_mtime_ns == written


def test_a_damaged_checkpoint_is_refused(at_step):
    at_step(3, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(SENTENCES, steps=9)
    Path("m.checkpoint/state.safetensors").write_bytes(b"cut short")
    with pytest.raises(headway.ModelError, match="damaged"):
        train(SENTENCES, resume=True)


@pytest.mark.parametrize("factor", [math.nan, 1e3])
@pytest.mark.parametrize("valid_fraction", [0, 0.1])
def test_divergence_keeps_the_last_good_model(prose, at_step, factor, valid_fraction):
    at_step(25, lambda trainer: trainer.network.head.weight.data.mul_(-factor))
    with pytest.raises(headway.TrainingFailed, match=r"diverged.*--lr.*step 20, is in m\."):
        train(prose, steps=60, eval_every=10, log_every=10, valid_fraction=valid_fraction)
    model = headway.load("m")
    assert model.evaluate("generate", prose)["loss"] < math.log(len(model.tokenizer))


@pytest.mark.parametrize("steps", [3, 50])
def test_a_failed_run_never_replaces_an_earlier_model(prose, steps):
    earlier = train(prose, steps=5)
    with pytest.raises(headway.TrainingFailed):
        train(prose, steps=steps, lr=100, overwrite=True)
    assert same_weights(headway.load("m"), earlier)


def test_an_interrupted_overwrite_leaves_the_earlier_model(at_step):
    earlier = train(SENTENCES, steps=2)
    at_step(3, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(SENTENCES, steps=9, overwrite=True)
    assert same_weights(headway.load("m"), earlier)
    assert info("m.checkpoint/model")["steps"] == 4
    train(SENTENCES, resume=True)
    assert info()["steps"] == 9


def test_two_runs_cannot_share_a_folder():
    with (
        Checkpoint(Path("m.checkpoint")).locked(),
        pytest.raises(headway.ModelError, match="Another run"),
    ):
        train(SENTENCES, steps=1)


def test_a_time_budget_ends_the_run_with_the_rate_near_zero(prose, monkeypatch):
    now, rates, step = [0.0], [], loop.Trainer.step

    def slow_step(trainer, lr):
        now[0] += 0.5
        rates.append(lr)
        return step(trainer, lr)

    monkeypatch.setattr(schedule.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(loop.Trainer, "step", slow_step)
    train(prose, minutes=0.45, warmup=3, lr=0.01)
    assert 18 < now[0] <= 27
    assert rates[:4] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01, 0.01]) and rates[-1] < 0.001


def test_training_leaves_the_callers_settings_alone():
    before = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    with torch.no_grad():
        train(SENTENCES, steps=2, threads=before[1] + 1).generate("The")
    headway.load("m")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), signal.getsignal(signal.SIGINT)) == before[1:]


def test_seeds_decide_the_weights(prose):
    first, again, other = (train(prose, steps=3, seed=n, overwrite=True) for n in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


def test_a_small_budget_reads_a_share_of_a_large_corpus_with_a_small_vocabulary():
    def reading(work=math.inf, **options):
        return sizing.plan_reading(TrainOptions(**options), 10**9, 1, work)

    short, long = reading(1e13, minutes=1), reading(1e18, minutes=1)
    assert short.share < 0.05 and short.vocab_size < long.vocab_size
    assert long.share == reading(epochs=1).share == 1
    assert (
        reading(steps=2000, batch_size=32, context_length=1024).share * 1e9 > 3 * 2000 * 32 * 1024
    )


def test_part_of_an_epoch_is_of_all_the_text(prose):
    Path("long.txt").write_text(prose.read_text("utf-8") * 100, "utf-8")
    train("long.txt", epochs=0.005, tokenizer="char")
    assert info()["data"]["tokens"]["train"] < 3e6
    assert info()["steps"] * info()["recipe"]["batch_size"] * 32 == pytest.approx(20_000, rel=0.1)


def test_a_narrow_model_is_not_made_deep():
    config, _ = sizing.fit(TrainOptions(width=16, steps=50_000), 512, 1e6, 1, math.inf)
    assert config.decoder_layers == 2


def test_a_model_that_appears_meanwhile_is_not_replaced_and_ours_is_not_lost(model, at_step):
    at_step(1, lambda trainer: model.save("m"))
    with pytest.raises(headway.TrainingFailed, match="trained model is in"):
        train(SENTENCES, steps=3)
    assert same_weights(headway.load("m"), model) and info("m.checkpoint/model")["steps"] == 3


def test_using_a_model_leaves_its_mode_alone_and_has_no_dropout():
    model = train(SENTENCES, steps=20, dropout=0.5)
    expected = model.generate("The", next_tokens=3), model.evaluate("generate", SENTENCES)
    model.network.train()
    assert (model.generate("The", next_tokens=3), model.evaluate("generate", SENTENCES)) == expected
    assert model.network.training


class Frame(list):
    columns = ("text", "label")


@pytest.mark.parametrize("data", [Frame(["text", "label"]), "word " * 100, "~nobody.txt", None, []])
def test_what_is_not_data_is_refused(data):
    with pytest.raises(headway.HeadwayError):
        headway.train("generate", data)


def test_the_digest_tells_texts_apart_by_their_boundaries():
    assert Text(["ab", "c"], DataOptions()).digest != Text(["a", "bc"], DataOptions()).digest
