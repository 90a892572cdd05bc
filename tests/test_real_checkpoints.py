"""Published checkpoints against `transformers`. Run with -s to see the errors."""

from pathlib import Path

import pytest
import torch
from checkpoints import (
    AWKWARD,
    assert_parity,
    assert_same_tokens,
    their_network,
    their_tokenizer,
)

import headway
from headway import ModelError
from headway.checkpoint.folder import save_folder
from headway.checkpoint.stored import Stored

pytestmark = pytest.mark.hub

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = [AWKWARD[0], "A fine film.", ("Who signed it?", "It was signed by Ada Lovelace in 1843.")]
LONG = "The committee met on Tuesday, and nobody could agree on what had been decided. " * 10


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name",
    [
        SST2,
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        slow("distilbert/distilroberta-base"),
        slow("distilbert/distilbert-base-uncased"),
        slow("distilbert/distilbert-base-cased-distilled-squad"),
        slow("bert-base-uncased"),
        slow("google-bert/bert-base-cased"),
        slow("dslim/bert-base-NER"),
        slow("FacebookAI/roberta-base"),
        slow("FacebookAI/xlm-roberta-base"),
        slow("sentence-transformers/all-MiniLM-L12-v2"),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
        slow("answerdotai/ModernBERT-base"),
    ],
)
def test_an_encoder_agrees_as_published_and_as_a_saved_classifier(name):
    stored = Stored(name, quiet=True)
    assert_same_tokens(stored.tokenizer, their_tokenizer(name))
    theirs = their_network(name, stored.info["task"] or "bare", whole=False)
    published = assert_parity(stored, stored.network(), theirs, [*INPUTS, LONG], gradients=False)
    del theirs

    bundle = stored.bundle(stored.network(stored.with_head("labels", 3, "single")))
    bundle.info["labels"] = ["a", "b", "c"]
    save_folder(bundle, Path("m"))
    assert_same_tokens(stored.tokenizer, their_tokenizer("m"))
    saved = assert_parity(stored, bundle.network, their_network("m", "classify"), INPUTS)
    Path("m/model.safetensors").unlink()  # pytest keeps its folders
    print(name, *(f"{error:.1e}" for error in published + saved))


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        slow("openai-community/gpt2"),
        slow("HuggingFaceTB/SmolLM2-135M"),
        slow("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
)
def test_a_language_model_agrees_and_gives_the_same_greedy_text(name):
    stored, tokenizer = Stored(name, quiet=True), their_tokenizer(name)
    bundle, theirs = stored.bundle(), their_network(name, "generate")
    assert_same_tokens(bundle.tokenizer, tokenizer)
    assert bundle.tokenizer.chat_template == tokenizer.chat_template
    errors = assert_parity(stored, bundle.network, theirs, INPUTS)
    print(name, *(f"{error:.1e}" for error in errors))

    prompts = ["Once upon a time", "The capital of France is"]
    results = headway.load(name, precision="fp32").generate(prompts, max_new_tokens=16)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        mask = torch.ones_like(ids)
        whole = theirs.generate(ids, attention_mask=mask, max_new_tokens=16, do_sample=False)[0]
        assert prompt + result.text == tokenizer.decode(whole, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_an_image_model_is_refused_by_name(name):
    with pytest.raises(ModelError, match=r"'resnet\d*'; supported are bert"):
        Stored(name, quiet=True)
