"""Every family against `transformers`, on small random checkpoints."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import (
    CONTEXT,
    DECODERS,
    ENCODERS,
    FAMILIES,
    assert_parity,
    assert_same_tokens,
    edit_json,
    relative_error,
    their_network,
    their_tokenizer,
    write_checkpoint,
)
from conftest import SENTENCES
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import headway
from headway import ModelError, kernels
from headway.checkpoint.folder import Bundle, load_folder, save_folder
from headway.checkpoint.stored import Stored
from headway.config import STYLES, Config
from headway.nn import Packed, Transformer
from headway.text.learn import learn_tokenizer

TEXTS = ["a", "The object of a class. " * 6, "Special names are good"]
INPUTS = [*TEXTS, ("Is this the first?", "No, that is the second text.")]
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """At these sizes, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A checkpoint that tests share, and so only read."""
    return cache(lambda *kind: write_checkpoint(tmp_path_factory.mktemp("stored"), *kind))


@pytest.fixture
def copy_of(written):
    return lambda *kind: Path(shutil.copytree(written(*kind), "m"))


def check(folder, head, inputs=INPUTS):
    stored = Stored(folder)
    assert_parity(stored, stored.network(), their_network(folder, head), inputs)
    return stored


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def same(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize(
    ("family", "head"),
    [(f, "classify") for f in FAMILIES]
    + [(f, "generate") for f in DECODERS]
    + [(f, head) for f in ENCODERS for head in ("tag", "answer")],
)
def test_logits_and_gradients_agree_before_and_after_saving(written, family, head):
    stored = check(written(family, head), head)
    save_folder(bundle := stored.bundle(), Path("saved"))
    saved = check(Path("saved"), head)
    assert saved.settings["model_type"] == family and saved.info["task"] == head
    assert same(saved.network(), bundle.network)
    assert Path("saved/generation_config.json").exists() == (head == "generate")


def test_bart_classifies_by_its_last_end_token(written):
    save_folder(check(written("bart", "classify"), "classify", TEXTS).bundle(), Path("saved"))
    assert check(Path("saved"), "classify", INPUTS[-1:]).settings["model_type"] == "bart"


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        (
            "bert",
            "classify",
            {"hidden_act": "gelu_new", "problem_type": "regression", "labels": "y"},
        ),
        ("bert", "classify", {"type_vocab_size": 1}),
        ("distilbert", "classify", {"sinusoidal_pos_embds": True, "activation": "relu"}),
        ("modernbert", "classify", {"classifier_pooling": "cls", "global_attn_every_n_layers": 3}),
        ("modernbert", "classify", {"classifier_pooling": "cls", "local_rope_theta": 50.0}),
        ("modernbert", "classify", {"norm_bias": True, "mlp_bias": True, "attention_bias": True}),
        ("modernbert", "classify", {"classifier_bias": True, "classifier_activation": "silu"}),
        ("modernbert", "bare", {}),
        ("distilbert", "bare", {}),
        ("gpt2", "generate", {"tie_word_embeddings": False, "n_inner": 40}),
        ("llama", "generate", {"rope_scaling": LLAMA_3, "tie_word_embeddings": True}),
        ("llama", "generate", {"attention_bias": True, "mlp_bias": True, "head_dim": 4}),
        ("qwen3", "bare", {"attention_bias": True, "num_key_value_heads": 1}),
    ],
)
def test_variants_agree_before_and_after_saving(family, head, settings):
    stored = check(write_checkpoint("m", family, head, **settings), head)
    save_folder(stored.bundle(), Path("saved"))
    saved = check(Path("saved"), head)
    assert saved.config == stored.config and saved.settings["model_type"] == family


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "classify"), ("modernbert", "classify"), ("qwen3", "generate")]
)
def test_the_tuned_kernels_agree(written, family, head):
    with kernels.tuned():
        check(written(family, head), head)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_classifier_gives_the_same_scores_in_a_batched_pipeline(written, family):
    stored = Stored(written(family))
    bundle = stored.bundle(stored.network(stored.with_head("labels", 2, "single")))
    bundle.info = {"task": "classify", "labels": ["bad", "good"], "window": 100}
    torch.nn.init.normal_(bundle.network.head.projection.weight)
    save_folder(bundle, Path("m"))
    their_network("m", "classify")
    pipeline = transformers.pipeline("text-classification", "m", top_k=None, batch_size=4)
    assert pipeline.tokenizer.model_max_length == 100
    assert_same_tokens(stored.tokenizer, pipeline.tokenizer)

    encoded = stored.tokenizer.core.encode_batch(INPUTS)
    segments = torch.tensor([segment for each in encoded for segment in each.type_ids])
    tokens = replace(Packed.of([each.ids for each in encoded]), segments=segments)
    results = pipeline(
        [{"text": t} for t in TEXTS] + [{"text": INPUTS[-1][0], "text_pair": INPUTS[-1][1]}]
    )
    good = [each["score"] for result in results for each in result if each["label"] == "good"]
    assert bundle.network(tokens).logits.softmax(-1)[:, 1].tolist() == pytest.approx(good, abs=1e-5)


def test_a_decoder_whose_inputs_end_in_its_padding_token_is_saved_with_another(written):
    stored = Stored(written("qwen3", "classify"))
    stored.tokenizer.core.post_processor = TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", stored.tokenizer.pad_id)]
    )
    save_folder(stored.bundle(), Path("m"))
    assert check("m", "classify").tokenizer.pad_id == Stored("m").settings["pad_token_id"]


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize(("beams", "ban"), [(1, 0), (3, 2)])
def test_decoding_gives_the_same_tokens(written, family, beams, ban):
    bundle, theirs = load_folder(written(family)), their_network(written(family), "generate")
    model = headway.load(written(family), precision="fp32")
    results = model.generate(TEXTS, max_new_tokens=12, beams=beams, no_repeat_ngram=ban)
    prompts = bundle.tokenizer.encode(TEXTS, frame=True)
    for ids, result in zip(prompts, results, strict=True):
        settings = {"max_new_tokens": 12, "num_beams": beams, "no_repeat_ngram_size": ban}
        expected = theirs.generate(torch.tensor([ids]), do_sample=False, **settings)[0].tolist()
        expected = expected[:-1] if result.finish_reason == "stop" else expected
        whole = bundle.tokenizer.decode(expected, special=True)
        assert bundle.tokenizer.decode(ids, special=True) + result.text == whole


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("head", ["masked", "tag", "answer"])
def test_other_heads_give_way_to_a_classifiers(written, family, head):
    stored = Stored(folder := written(family, head))
    assert stored.config.max_len == CONTEXT
    body = stored.network(stored.with_head("none"))
    assert_parity(stored, body, their_network(folder, head).base_model, INPUTS, False)
    projection = stored.network(stored.with_head("labels", 3, "single")).head.projection
    assert projection.weight.std() < 0.03 and not projection.bias.any()


def test_stored_parts_of_a_head_are_kept_and_the_rest_follow_the_seed(written):
    for kind, name in (("bert", "bare"), "pooler.dense"), (("modernbert",), "head.dense"):
        stored = Stored(folder := written(*kind))
        head = stored.network(stored.with_head("labels", 5, "multi")).head
        assert head.dense.weight.equal(load_file(folder / "model.safetensors")[f"{name}.weight"])

    stored, before = Stored(written("roberta", "classify")), torch.get_rng_state()
    trained = stored.network(replace(stored.config, dropout=0.3))
    assert torch.get_rng_state().equal(before) and not trained.training
    new = stored.network(new_head=True)
    assert new.head.dense.weight.equal(trained.head.dense.weight) and not same(new, trained)
    torch.set_rng_state(before)
    assert same(stored.network(new_head=True), new)
    assert stored.network(stored.with_head("labels", 7, "single")).head.projection.out_features == 7


@pytest.mark.parametrize(
    ("settings", "kind", "labels"),
    [
        ({}, "single", ["no", "maybe", "yes"]),
        ({"problem_type": "multi_label_classification"}, "multi", ["no", "maybe", "yes"]),
        ({"problem_type": "regression", "id2label": {"0": "stars"}}, "number", ["stars"]),
        ({"id2label": {"0": "relevant"}}, "multi", ["relevant"]),
        ({"id2label": {"1": 7, "0": "x"}}, "single", ["x", "7"]),
        ({"id2label": None}, "single", ["LABEL_0", "LABEL_1"]),
    ],
)
def test_labels_are_read_as_a_pipeline_reads_them(copy_of, settings, kind, labels):
    edit_json(copy_of("bert", "classify") / "config.json", **settings)
    assert (Stored("m").config.label_kind, Stored("m").info["labels"]) == (kind, labels)


@pytest.mark.parametrize("form", ["bf16", "shards", "pickle", "pickled shards"])
def test_every_form_of_weight_file(copy_of, form):
    theirs = their_network(folder := copy_of("qwen2"), "generate")
    (folder / "model.safetensors").unlink()
    state = theirs.state_dict()  # has the tied matrix under both its names
    if form == "bf16":
        theirs.bfloat16().save_pretrained(folder)
    elif form == "shards":
        theirs.save_pretrained(folder, max_shard_size="30kB")
    elif form == "pickled shards":
        shards = {key: f"pytorch_model-0000{i % 2}-of-00002.bin" for i, key in enumerate(state)}
        for shard in set(shards.values()):
            torch.save({k: v for k, v in state.items() if shards[k] == shard}, folder / shard)
        index = json.dumps({"metadata": {}, "weight_map": shards})
        (folder / "pytorch_model.bin.index.json").write_text(index)
    else:
        torch.save(state, folder / "pytorch_model.bin")
    save_folder(check(folder, "generate").bundle(), folder)
    assert [path.name for path in folder.glob("*model*")] == ["model.safetensors"]


def test_the_oldest_pickles_are_refused_with_a_remedy_that_works(copy_of):
    state = their_network(folder := copy_of("qwen2"), "generate").state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(state, file := folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(ModelError, match=r"before PyTorch 1\.6.*torch\.save"):
        Stored(folder).network()
    torch.save(torch.load(file, weights_only=False), file)
    check(folder, "generate")


def _as_old_bert(tensors):
    def old(name):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return name.removeprefix("bert.")

    positions = {"embeddings.position_ids": torch.arange(CONTEXT)[None]}
    return {old(name): tensor for name, tensor in tensors.items()} | positions


def _as_old_gpt2(tensors):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks


def _under_the_heads_name(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): t for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (("bert", "classify"), _as_old_bert),
        (("gpt2",), _as_old_gpt2),
        (("qwen2",), _under_the_heads_name),
    ],
)
def test_other_names_for_the_same_tensors(copy_of, kind, change):
    expected = Stored(folder := copy_of(*kind)).network()
    rewrite(folder, change)
    stored = Stored(folder)
    assert same(stored.network(), expected)
    assert same(
        stored.network(stored.with_head("labels", 2, "single")).stacks[0], expected.stacks[0]
    )


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"model_type": "mt5"}, "'mt5'; supported are bert, distilbert, roberta"),
        ("bert", {"model_type": None, "architectures": None, "architecture": "resnet18"}, "resnet"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"hidden_size": "wide"}, "whole number"),
        ("bert", {"layer_norm_eps": None}, "positive number"),
        ("bert", {"vocab_size": 10**15}, "at most"),
        ("modernbert", {"num_hidden_layers": 10**12, "layer_types": None}, "1 to 1,024"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    ],
)
def test_unsupported_settings_are_refused_from_config_json_alone(
    written, family, settings, message
):
    edit_json(shutil.copy(written(family) / "config.json", "config.json"), **settings)
    with pytest.raises(ModelError, match=message):
        Stored(".")


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (("bert", "classify"), without("1.attention.self.key"), "lack bert.encoder.layer.1"),
        (("bert", "classify"), without("classifier"), "lack classifier.weight"),
        (("bert", "classify"), without("pooler"), "lack bert.pooler"),
        (("llama",), without("lm_head"), "lack lm_head.weight"),
        (("llama",), lambda t: t | {"model.adapter.weight": torch.ones(1)}, "have model.adapter"),
        (("llama",), lambda t: {k: v.to(torch.int8) for k, v in t.items()}, "quantized"),
        (("qwen2",), lambda t: t | {"lm_head.weight": -t["model.embed_tokens.weight"]}, "differ"),
    ],
)
def test_every_tensor_is_accounted_for(copy_of, kind, change, message):
    rewrite(copy_of(*kind), change)
    with pytest.raises(ModelError, match=message):
        Stored("m").network()


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(written):
    edit_json(shutil.copy(written("llama") / "config.json", "."), vocab_size=15 * 10**9)
    with pytest.raises(ModelError, match="GB of memory"):
        Stored(".").network()


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_of_a_checkpoint_is_run_or_passed_on(copy_of):
    (copy_of("bert") / "custom.py").write_text("import os; os.mkdir('ran')")
    remote = {"auto_map": {"AutoModel": "custom.Model"}, "_name_or_path": "/home/someone/bert"}
    edit_json("m/config.json", attention_probs_dropout_prob=0.25, **remote)
    edit_json("m/tokenizer_config.json", **remote)
    save_folder(load_folder(Path("m")), Path("saved"))
    assert Stored("saved").settings["attention_probs_dropout_prob"] == 0.25
    for path in Path("saved").iterdir():
        assert b"someone" not in path.read_bytes() and b"auto_map" not in path.read_bytes()

    Path("m/model.safetensors").unlink()
    torch.save({"weight": _MakesAFolder()}, "m/pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        Stored("m").network()
    assert not Path("ran").exists()


def test_weights_outlive_their_file(copy_of, written):
    network = Stored(copy_of("gpt2")).network()
    with Path("m/model.safetensors").open("r+b") as file:
        file.write(bytes(Path("m/model.safetensors").stat().st_size))
    assert same(network, Stored(written("gpt2")).network())


def test_loading_a_folder_imports_nothing_slow(written):
    script = (
        "import sys; from headway.checkpoint.stored import Stored; s = Stored(sys.argv[1]);"
        "s.bundle(s.network(s.with_head('labels', 2)));"
        "assert not {'torch._dynamo', 'huggingface_hub', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, written("bert")], check=True)


MODERNBERT = {
    "encoder_layers": 2,
    "positions": "rotary",
    "scale_embeddings": False,
    "embedding_norm": True,
    "norm_first": True,
    "skip_first_norm": True,
    "gated": True,
    "activation": "gelu",
    "head": "labels",
    "num_labels": 2,
    "head_activation": "gelu",
    "head_norm": True,
    "bias": ("labels",),
    "dropout": 0.1,
}


def from_scratch(kind="bpe", **design):
    tokenizer = learn_tokenizer(kind, SENTENCES, 300, True)
    config = Config(d_model=16, num_heads=2, d_ff=24, vocab_size=len(tokenizer), **design)
    info = {"task": "classify", "labels": ["a", "b"]} if config.head == "labels" else {"task": None}
    info |= {"data": {}, "metrics": {}}
    save_folder(bundle := Bundle(Transformer(config).eval(), tokenizer, info, {}), Path("m"))
    return bundle


@pytest.mark.parametrize("kind", ["bpe", "char", "word"])
def test_a_classifier_from_scratch_in_modernberts_design_is_saved_as_one(kind):
    bundle, stored = from_scratch(kind, **MODERNBERT), Stored("m")
    assert stored.config == bundle.network.config
    assert_parity(stored, bundle.network, their_network("m", "classify"), INPUTS)
    assert_same_tokens(bundle.tokenizer, their_tokenizer("m"))


@pytest.mark.parametrize(
    "change", [{"scale_embeddings": True}, {"pooling": "last"}, {"bias": False}]
)
def test_a_design_that_no_class_has_is_saved_as_our_own(change):
    bundle, stored = from_scratch(**MODERNBERT | change), Stored("m")
    assert stored.settings["model_type"] == "headway" and stored.config == bundle.network.config


@pytest.mark.parametrize("style", STYLES)
def test_our_own_language_models_become_classifiers(style):
    base = from_scratch(decoder_layers=1, **STYLES[style])
    stored = Stored("m")
    network = stored.network(stored.with_head("labels", 2, "single"))
    assert network.config.pooling == "last" and same(network.decoder, base.network.decoder)
    (bundle := stored.bundle(network)).info["labels"] = ["a", "b"]
    save_folder(bundle, Path("m"))
    tokens = Packed.of(base.tokenizer.encode(SENTENCES))
    assert relative_error(Stored("m").network()(tokens).logits, network(tokens).logits) == 0
    assert not Path("m/generation_config.json").exists()
