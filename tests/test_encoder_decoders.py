"""T5, BART and Marian against `transformers`, on small random checkpoints."""

from functools import cache
from pathlib import Path

import pytest
import torch
from checkpoints import (
    AWKWARD,
    ENCODER_DECODERS,
    assert_parity_with_source,
    assert_same_tokens,
    edit_json,
    their_network,
    their_tokenizer,
    write_checkpoint,
)
from safetensors.torch import load_file, save_file

import headway
from headway import ModelError, kernels
from headway.checkpoint.folder import save_folder
from headway.checkpoint.stored import Stored
from headway.decoding import loop

SOURCES = ["a", "The object of a class. " * 9, "Special names are good", "If it is not"]
TARGETS = ["An object is made from a class, and has its methods. " * 3, "b", "good", "no name"]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp("stored"), family))


def check(folder):
    stored = Stored(folder)
    theirs = their_network(folder, "translate")
    assert_parity_with_source(stored, stored.network(), theirs, SOURCES, TARGETS)
    return stored


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_tokens_logits_and_gradients_agree_before_and_after_saving(written, family):
    stored = check(written(family))
    save_folder(stored.bundle(), Path("saved"))
    assert check(Path("saved")).settings["model_type"] == family.removeprefix("flan-")
    for folder in written(family), Path("saved"):
        ours, theirs = Stored(folder).tokenizer, their_tokenizer(folder)
        if family != "marian":
            assert_same_tokens(ours, theirs)
            continue
        texts = [*AWKWARD, ">>deu<< The name", "Special names"]
        assert ours.encode(texts, frame=True) == theirs(texts).input_ids
        targets = theirs(text_target=texts).input_ids
        assert ours.encode_targets(texts, frame=True) == targets != theirs(texts).input_ids
        assert ours.decode(targets[-1]) == "Special names"


def test_the_tuned_kernels_agree_on_relative_positions(written):
    with kernels.tuned():
        check(written("flan-t5"))


def test_a_t5_with_its_own_head_keeps_it_and_shared_embeddings_may_have_any_name():
    folder = write_checkpoint("m", "flan-t5")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = torch.randn_like(tensors["shared.weight"])
    tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"].clone()
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    save_folder(check(folder).bundle(), Path("saved"))
    assert check(Path("saved")).network().head.weight.equal(tensors["lm_head.weight"])

    tensors["encoder.embed_tokens.weight"] += 1
    save_file(tensors, "saved/new")
    Path("saved/new").replace("saved/model.safetensors")
    with pytest.raises(ModelError, match="differ"):
        Stored("saved").network()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {"max_length": 15}),
        ("t5", {"max_length": 15, "num_beams": 4}),
        ("flan-t5", {"max_length": 40, "num_beams": 2, "length_penalty": 0.5, "min_length": 4}),
        ("bart", {"max_length": 12, "forced_bos_token_id": 0, "no_repeat_ngram_size": 2}),
        (
            "bart",
            {"max_length": 20, "min_length": 6, "num_beams": 4, "length_penalty": 2.0}
            | {"forced_bos_token_id": 0, "no_repeat_ngram_size": 3, "early_stopping": True},
        ),
        ("marian", {"max_length": 20, "num_beams": 3, "bad_words_ids": [[2]]}),
        ("marian", {"max_length": 12, "num_beams": 3, "early_stopping": "never"}),
        ("marian", {"max_length": 12, "num_beams": 5, "repetition_penalty": 1.5}),
    ],
)
def test_greedy_and_beam_search_give_the_same_text(family, settings, monkeypatch):
    folder, tokenizer = write_checkpoint("m", family), their_tokenizer("m")
    theirs, sources = their_network(folder, "translate"), SOURCES + TARGETS
    with torch.no_grad():  # so that outputs follow their sources, and end at various lengths
        for name, weight in theirs.named_parameters():
            weight *= 3 if "decoder" in name and weight.dim() == 2 and "pos" not in name else 1
        inputs = tokenizer(sources, return_tensors="pt", padding=True)
        usual = theirs.generate(**inputs, max_length=12, forced_eos_token_id=None)[:, 2:]
        table, end = theirs.get_output_embeddings().weight, tokenizer.eos_token_id
        table[end] = 0.9 * table[usual[usual != end].mode().values]
    theirs.save_pretrained(folder)
    edit_json(folder / "generation_config.json", **settings)
    theirs, count = their_network(folder, "translate"), settings.get("num_beams", 1)
    expected = theirs.generate(**inputs, num_return_sequences=count)
    expected = tokenizer.batch_decode(expected, skip_special_tokens=True)

    monkeypatch.setattr(loop, "MAX_ROWS", 3 * count)  # so that rows leave and others join
    model = headway.load(folder, precision="fp32")
    results = model.generate(sources, n_best=count)
    found = [x.text.strip() for result in results for x in result.n_best or [result]]
    assert found == [text.strip() for text in expected] and len(set(found)) > 1
    assert "".join(model.stream(sources[2])) == results[2].text


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", {"feed_forward_proj": "gated-mish"}, "gated-mish"),
        ("bart", {"decoder_ffn_dim": 8}, "decoder_ffn_dim"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder"),
    ],
)
def test_unsupported_settings_are_refused(written, family, settings, message):
    Path("config.json").write_bytes((written(family) / "config.json").read_bytes())
    edit_json("config.json", **settings)
    with pytest.raises(ModelError, match=message):
        Stored(".")


@pytest.mark.parametrize("special", [True, False])
def test_only_a_special_token_may_lack_its_row_of_weights(special):
    tokenizer = their_tokenizer(write_checkpoint("m", "bart"))
    tokenizer.add_tokens(["<new>"], special_tokens=special)
    tokenizer.save_pretrained("m")
    if special:
        assert headway.load("m").generate("a <new>", min_new_tokens=3, max_new_tokens=9).tokens > 2
    else:
        with pytest.raises(ModelError, match="more tokens than"):
            headway.load("m")
