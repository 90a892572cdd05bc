import random

import pytest
import torch
from checkpoints import edit_json, write_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import headway
from headway.decoding.pieces import TextStream
from headway.decoding.sampling import Sampling, choose, constrain
from headway.decoding.sequence import Sequence
from headway.text.learn import learn_tokenizer

PROMPTS = ["The object", "", "A class can implement certain operations that are", "x" * 300, "If"]
BYTES = learn_tokenizer("bpe", ["ab ab ab"], 262, False)


@pytest.mark.parametrize(
    ("temperature", "k", "p"), [(1, 0, 1), (0.5, 5, 1), (1.5, 0, 0.7), (1, 8, 0.5)]
)
def test_sampling_has_the_odds_that_transformers_gives(temperature, k, p):
    logits = scores = torch.randn(1, 30)
    for warp in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(k or 30),
        TopPLogitsWarper(p),
    ):
        scores = warp(None, scores)
    draws = [(n + 0.5) / 5000 for n in range(5000)]
    tokens = choose(
        logits.expand(5000, -1), Sampling(temperature=temperature, top_k=k, top_p=p), draws
    )
    shares = torch.tensor(tokens).bincount(minlength=30) / 5000
    torch.testing.assert_close(shares, scores.softmax(-1)[0], atol=3e-4, rtol=0)


def test_extreme_draws_never_choose_a_suppressed_token():
    settings = Sampling(suppress_tokens=(0, 3))
    constrain(logits := torch.zeros(2, 4), settings, [([1], [])] * 2)
    assert choose(logits, settings, [0.0, 1 - 1e-16]) == [1, 2]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 3, "top_p": 0.9, "stop": "the"}])
def test_batches_streams_and_single_prompts_agree_past_the_context(model, options):
    options |= {"max_new_tokens": 90}
    batch = model.generate(PROMPTS, **options)
    assert batch == [model.generate(prompt, **options) for prompt in PROMPTS]
    assert [each.text for each in batch] == ["".join(model.stream(x, **options)) for x in PROMPTS]
    assert len({each.text for each in batch}) > 1


def test_more_prompts_than_rows_come_back_in_order(model):
    options = {"seed": 0, "max_new_tokens": 40, "stop": ["\n", " the"]}
    assert model.generate(PROMPTS * 70, **options) == model.generate(PROMPTS, **options) * 70


@torch.no_grad()
def test_past_the_context_it_goes_on_from_the_last_half(model):
    ids = model.tokenizer.encode(["The object"])[0]
    start, first = len(ids), 0
    for _ in range(80):
        first = len(ids) - 16 if len(ids) - first > 32 else first
        logits = model.network(torch.tensor([ids[first:]])).logits[0, -1]
        ids.append(3 + int(logits[3:].argmax()))
    result = model.generate("The object", temperature=0, max_new_tokens=80, min_new_tokens=80)
    assert (result.text, result.tokens) == (model.tokenizer.decode(ids[start:]), 80)
    assert result.finish_reason == "length"


def test_seeds_repeat_and_no_seed_varies(model):
    assert (
        model.generate("The", seed=1)
        == model.generate("The", seed=1)
        != model.generate("The", seed=2)
    )
    first, second = model.generate(["The", "The"])
    assert first != second


def test_a_stop_string_ends_the_text_before_it(model):
    whole = model.generate("The", seed=1, max_new_tokens=60).text
    result = model.generate("The", seed=1, max_new_tokens=60, stop=[stop := whole[40:47], "☃"])
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")


@given(
    st.text("ab é你👩", max_size=30), st.lists(st.text("ab 你", min_size=1, max_size=3), max_size=1)
)
def test_pieces_never_break_a_character_or_leak_a_stop_string(text, stops):
    sequence = Sequence(BYTES.encode(["👩你"])[0], Sampling(), random.Random())
    stream, pieces = TextStream(sequence, BYTES, stops), []
    for token in BYTES.encode([text])[0]:
        if not sequence.finish_reason:
            sequence.generated.append(token)
            pieces.append(stream.read())
    if not sequence.finish_reason:
        sequence.finish_reason = "length"
        pieces.append(stream.read())
    assert "".join(pieces) == (text.split(stops[0])[0] if stops else text)


def test_next_tokens_are_the_networks_odds(model):
    listed = model.generate("The object", next_tokens=4).next_tokens
    top = model.network(model.tokenize("The object")).logits[-1].softmax(-1).topk(4)
    assert [each.token for each in listed] == [model.tokenizer.decode([i]) for i in top.indices]
    assert [each.probability for each in listed] == pytest.approx(top.values.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a", {"temprature": 1}, "Did you mean 'temperature'"),
        ("a", {"top_p": 0}, "--top-p must be above 0"),
        ("a", {"temperature": float("nan")}, "must be a number"),
        ("a", {"max_new_tokens": "5"}, "must be a whole number"),
        ("a", {"stop": ""}, "not empty"),
        ("a", {"min_new_tokens": 5, "max_new_tokens": 2}, "must not be above"),
        (["a", 5], {}, "Item 2 is int"),
        (5, {}, "not int"),
        ("\udcff", {}, "not valid Unicode"),
    ],
)
def test_mistakes_raise_headway_errors(model, text, options, message):
    with pytest.raises(headway.HeadwayError, match=message):
        model.generate(text, **options)


def test_any_of_a_checkpoints_end_tokens_stops_it():
    folder = write_checkpoint("base", "llama")
    model = headway.load(folder)
    first = model.network(model.tokenize("the name")).logits[-1].argmax().item()
    assert model.generate("the name", max_new_tokens=1).finish_reason == "length"
    edit_json(folder / "generation_config.json", eos_token_id=[2, first])
    assert headway.load(folder).generate("the name").tokens == 0
