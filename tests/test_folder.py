"""Model folders, with `transformers` as the oracle."""

import contextlib
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import write_checkpoint
from conftest import SENTENCES, SMALL, same_weights
from torch.testing import assert_close

import headway
from headway.checkpoint import files
from headway.checkpoint.folder import check_destination, load_folder, save_folder


@pytest.fixture(scope="module")
def oracle(model):
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        model.folder, output_loading_info=True
    )
    assert not any(report.values())
    return network


def test_transformers_gives_the_same_logits_and_gradients(model, oracle):
    ids = torch.randint(3, len(model.tokenizer), (2, 32))
    ours = model.network(ids[:, :-1], labels=ids[:, 1:])
    theirs = oracle(ids, labels=ids)
    assert_close(ours.logits, theirs.logits[:, :-1], atol=1e-4, rtol=1e-4)
    assert_close(
        torch.autograd.grad(ours.loss, model.network.decoder.embedding.weight),
        torch.autograd.grad(theirs.loss, oracle.get_input_embeddings().weight),
    )


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_pipeline_gives_the_same_greedy_text(model, penalty):
    pipeline = transformers.pipeline("text-generation", str(model.folder))
    options = {"max_new_tokens": 20, "repetition_penalty": penalty}
    theirs = pipeline("The object", do_sample=False, return_full_text=False, **options)
    assert (
        model.generate("The object", temperature=0, **options).text == theirs[0]["generated_text"]
    )


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_transformers_gives_the_same_tokens(kind):
    ours = headway.train("generate", SENTENCES, tokenizer=kind, steps=1, quiet=True)
    theirs, text = transformers.AutoTokenizer.from_pretrained(ours.folder), "The cat [SEP] 你好."
    assert theirs(text).input_ids == ours.tokenize(text).ids.tolist()
    assert theirs.decode(theirs(SENTENCES[0]).input_ids, skip_special_tokens=True) == SENTENCES[0]


@torch.no_grad()
def test_scores_equal_a_token_by_token_sum(model, oracle):
    text = "Über objects: a class can implement operations. " * 5
    Path("test.txt").write_text(text, encoding="utf-8")
    ids = [model.tokenizer.start_id, *model.tokenizer.encode([text])[0]]
    nats, count = 0.0, len(ids) - 1
    for place in range(1, len(ids)):
        window_end = min(max(32, math.ceil(place / 16) * 16), count)
        logits = oracle(torch.tensor([ids[window_end - 32 : place]])).logits[0, -1]
        nats -= logits.log_softmax(-1)[ids[place]].item()
    scores = model.evaluate("generate", "test.txt")
    assert scores["tokens"] == count > 64
    assert scores["loss"] == pytest.approx(nats / count, rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / count), rel=1e-4)
    assert scores["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len(text.encode()), rel=1e-5
    )
    in_bf16 = headway.load(model.folder, precision="bf16").evaluate("generate", "test.txt")
    assert in_bf16["perplexity"] == pytest.approx(scores["perplexity"], rel=0.005)


@pytest.mark.parametrize(("style", "model_type"), [("modern", "nanochat"), ("classic", "headway")])
def test_a_folder_reloads_whole_and_quotes_no_data_or_path(style, model_type, prose, tmp_path):
    options = {"style": style, "valid": prose, "dropout": 0.1, "out": tmp_path / "m", **SMALL}
    trained = headway.train("generate", prose, steps=3, quiet=True, **options)
    loaded = headway.load("m", precision="fp32")
    assert same_weights(trained, loaded)
    assert loaded.evaluate("generate", prose)["loss"] == pytest.approx(
        loaded.metrics["validation"]["loss"]
    )
    assert files.read_json(Path("m/config.json"))["model_type"] == model_type
    assert {path.name for path in tmp_path.iterdir()} == {"m", "m.report.html"}
    for path in Path("m").iterdir():
        for secret in prose.read_bytes()[100:130], bytes(prose.parent), bytes(tmp_path):
            assert secret not in path.read_bytes()


def test_saving_after_a_loop_of_your_own_drops_the_old_scores(model):
    loaded = headway.load(model.folder)
    loaded.save("copy")
    assert headway.load("copy").metrics == model.metrics != {}
    tokens = loaded.tokenize(["one text", "another"])
    loaded.network(tokens, labels=tokens.ids).loss.backward()
    torch.optim.SGD(loaded.network.parameters(), 0.1).step()
    with pytest.raises(headway.ModelError, match="overwrite"):
        loaded.save("copy")
    loaded.save("copy", overwrite=True)
    assert same_weights(headway.load("copy"), loaded) and not headway.load("copy").metrics


def test_overwriting_keeps_files_that_headway_did_not_write(model):
    model.save("m")
    for name in "notes.txt", "README.md":
        Path("m", name).write_text("mine")
    for _ in range(2):
        headway.train("generate", SENTENCES, out="m", steps=1, overwrite=True, quiet=True)
        assert Path("m/notes.txt").read_text() == Path("m/README.md").read_text() == "mine"
    Path("project").mkdir()
    Path("project/config.json").write_text("mine")
    with pytest.raises(headway.ModelError, match="not part of a model"):
        model.save("project", overwrite=True)


@pytest.mark.parametrize("moves", range(0, 10, 2))
def test_a_crash_while_saving_leaves_the_old_model_or_the_new(model, monkeypatch, moves):
    old = headway.train("generate", SENTENCES, out="m", steps=1, quiet=True)
    allowed = iter(range(moves))
    for name in "rename", "replace":
        move = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *paths, move=move: (next(allowed), move(*paths)))
    with pytest.raises((StopIteration, RuntimeError)):
        model.save("m", overwrite=True)
    assert same_weights(headway.load("m"), model if moves else old)


@pytest.mark.parametrize("moves", [0, 1, 4, None])
def test_no_part_of_an_earlier_model_outlives_it_even_in_a_crash(monkeypatch, moves):
    old, new = write_checkpoint("m", "qwen2"), load_folder(write_checkpoint("new", "bert"))
    for name in "merges.txt", "notes.txt":
        (old / name).write_text("kept?")
    check_destination(old, overwrite=True)
    allowed = iter(range(99 if moves is None else moves))
    for name in "rename", "replace":
        move = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *paths, move=move: (next(allowed), move(*paths)))
    with contextlib.suppress(StopIteration, RuntimeError):
        save_folder(new, old)
    assert (load_folder(old).tokenizer.chat_template is None) == (moves != 0)
    stale = {"merges.txt", "chat_template.jinja", "generation_config.json"}
    assert stale & set(files.visible_files(old)) == (stale if moves == 0 else set())
    assert (old / "notes.txt").exists()


def test_the_card_names_the_base_the_labels_and_the_plain_scores():
    bundle = load_folder(write_checkpoint("base", "distilbert", "classify"))
    scores = {"accuracy": 91.25, "by_label": {"yes": {"f1": 3.0}}}
    bundle.info |= {"base": "someone/bert@v2", "metrics": {"validation": scores}}
    save_folder(bundle, Path("m"))
    card = Path("m/README.md").read_text()
    assert "base_model: someone/bert\n" in card and "`no`, `maybe`, `yes`" in card
    assert "| validation | accuracy | 91.25 |" in card and "by_label" not in card
    assert len({path.stat().st_mode for path in Path("m").iterdir()}) == 1


def test_a_design_written_with_fewer_settings_still_opens():
    options = {"style": "classic", "steps": 1, "quiet": True, **SMALL}
    trained = headway.train("generate", SENTENCES, out="m", **options)
    design = files.read_json(Path("m/config.json"))["design"]
    later = {"head", "kv_heads", "d_head", "gated", "segments", "pooling", "local_layers"}
    edit("m/config.json", design={k: v for k, v in design.items() if k not in later})()
    assert same_weights(headway.load("m"), trained)


def edit(name, **changes):
    return lambda: files.write_json(Path(name), json.loads(Path(name).read_text()) | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit("m/headway.json", format_version=2), "newer Headway"),
        (edit("m/config.json", model_type="mamba"), "'mamba'; supported are bert"),
        (edit("m/config.json", final_logit_softcapping=15.0), "final_logit_softcapping"),
        (edit("m/config.json", num_hidden_layers=1), "weights have model.layers.1"),
        (edit("m/config.json", num_hidden_layers=3), "weights lack model.layers.2"),
        (edit("m/config.json", intermediate_size=8), "not the size"),
        (lambda: Path("m/model.safetensors").write_bytes(b"cut"), "model.safetensors is damaged"),
        (lambda: Path("m/tokenizer.json").write_text("{"), "tokenizer.json is damaged"),
        (lambda: Path("m/config.json").unlink(), "has no config.json"),
        (lambda: shutil.rmtree("m"), "no model folder"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(model, damage, message):
    model.save("m")
    damage()
    with pytest.raises(headway.ModelError, match=message):
        headway.load("./m")
