"""Published checkpoints against `transformers`. Run with -s to see the errors."""

from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import (
    AWKWARD,
    assert_parity,
    assert_parity_with_source,
    assert_same_tokens,
    their_network,
    their_tokenizer,
)

import headway
from headway import ModelError
from headway.checkpoint.folder import save_folder
from headway.checkpoint.stored import Stored
from headway.text.chat import Chat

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


@pytest.mark.parametrize(
    "name",
    ["google-t5/t5-small", slow("google/flan-t5-small"), slow("facebook/bart-base")],
)
def test_an_encoder_decoder_agrees_and_writes_the_same_text(name):
    stored, tokenizer, texts = Stored(name, quiet=True), their_tokenizer(name), [LONG, INPUTS[1]]
    assert_same_tokens(stored.tokenizer, tokenizer)
    model = headway.load(name, precision="fp32")
    model.save("m")
    theirs = their_network("m", "translate")
    errors = assert_parity_with_source(stored, model.network, theirs, texts, texts[::-1])
    print(name, *(f"{error:.1e}" for error in errors))
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    for network in theirs, their_network(name, "translate", whole=False):
        expected = network.generate(**inputs, max_new_tokens=8, num_beams=3)
        found = [each.text for each in model.generate(texts, max_new_tokens=8, beams=3)]
        assert found == tokenizer.batch_decode(expected, skip_special_tokens=True)
    Path("m/model.safetensors").unlink()


def test_t5_translates_a_document():
    model = headway.load("google-t5/t5-small", precision="fp32")
    result = model.translate(
        "The house is\nwonderful. Thank you.\n\nGood morning.", target_lang="de"
    )
    assert result.text == "Das Haus ist wunderbar. Vielen Dank.\n\nGuten Morgen."


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        slow("sentence-transformers/all-MiniLM-L12-v2"),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_vectors_equal_those_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    texts = [*AWKWARD[:5], " A fine film. ", "", LONG[:300]]
    found = [each.embedding for each in headway.load(name, precision="fp32").embed(texts)]
    expected = SentenceTransformer(name).encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(found), expected)


@pytest.mark.slow
def test_only_a_model_that_has_met_unanswerable_questions_gives_no_answer():
    names = "deepset/roberta-base-squad2", "distilbert/distilbert-base-cased-distilled-squad"
    questions = ["Who signed it?", "What colour is the car?"]
    second, first = (headway.load(name).answer(questions, INPUTS[2][1]) for name in names)
    assert [each.answer for each in second] == ["Ada Lovelace", None]
    assert first[0].answer == "Ada Lovelace" and first[1].answer


@pytest.mark.slow
def test_a_chat_has_the_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [{"role": x, "content": AWKWARD[0]} for x in ("user", "assistant", "user")]
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    expected = theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert Chat(Stored(name, quiet=True).tokenizer).prompt(turns) == expected


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_an_image_model_is_refused_by_name(name):
    with pytest.raises(ModelError, match=r"'resnet\d*'; supported are bert"):
        Stored(name, quiet=True)
