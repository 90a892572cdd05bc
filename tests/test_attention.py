"""Attention weights and explanations, against `transformers`."""

import base64
import json
import zlib
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import ENCODER_DECODERS, FAMILIES, their_network, their_tokenizer, write_checkpoint
from conftest import command
from matplotlib.image import imread

import headway
from headway import DataError, LimitError, OptionError

LONG = "The name of a class is good, and an object is awful. " * 2  # past ModernBERT's local window


def eager(folder, head):
    network = their_network(folder, head, whole=False)
    return type(network).from_pretrained(folder, attn_implementation="eager")


def assert_same(ours, theirs):
    assert torch.allclose(ours.weights, torch.cat(theirs), atol=1e-5)
    assert (len(ours.queries), len(ours.keys)) == theirs[0].shape[2:]


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_equal_those_of_transformers(family):
    folder = write_checkpoint("model", family, "classify")
    inputs = their_tokenizer(folder)(LONG, "a pair", return_tensors="pt")
    if family == "distilbert":
        inputs.pop("token_type_ids")
    (heads,) = headway.load(folder).attention(LONG, "a pair").kinds.values()
    assert_same(heads, eager(folder, "classify")(**inputs, output_attentions=True).attentions)


@pytest.mark.parametrize(
    "family, head", [*((x, "translate") for x in ENCODER_DECODERS), ("bart", "classify")]
)
def test_so_do_an_encoder_decoders(family, head):
    folder, target = (
        write_checkpoint("model", family, head),
        "good name" if head == "translate" else None,
    )
    inputs = their_tokenizer(folder)(LONG, text_target=target, return_tensors="pt")
    theirs = eager(folder, head)(**inputs, output_attentions=True)
    ours = headway.load(folder).attention(LONG, target=target)
    for kind in "encoder", "decoder", "cross":
        assert_same(getattr(ours, kind), theirs[f"{kind}_attentions"])


def test_an_encoder_decoder_is_shown_writing_its_own_output(zoo):
    model = headway.load(zoo["rewriter"], precision="fp32")
    written = model.generate("a name", max_new_tokens=48, temperature=0)
    assert len(model.attention("a name").cross.queries) == written.tokens + 1


def test_the_page_holds_the_weights_to_half_a_point_and_int8_draws_exact_ones(zoo):
    found = (model := headway.load(zoo["talker"], precision="int8")).attention(LONG)
    assert "".join(found.decoder.keys) == LONG and model.generate("a", max_new_tokens=1).tokens == 1
    assert torch.equal(
        found.decoder.weights, headway.load(zoo["talker"]).attention(LONG).decoder.weights
    )
    roots = np.frombuffer(zlib.decompress(base64.b64decode(found.packed()[0]["data"])), np.uint8)
    assert np.abs((roots / 255) ** 2 - found.decoder.weights.flatten().numpy()).max() < 0.005


def test_the_command_draws_a_png_and_keeps_an_earlier_file(zoo):
    words = "attention", zoo["rewriter"], r"$\\frac{ 你好 $", "--target", "good", "--out", "a.png"
    command(*words, "--layer", 2, "--head", 2)
    assert imread("a.png").shape[0] > 2000 and imread("a.png").std() > 0.05
    with pytest.raises(OptionError, match="--overwrite"):
        command(*words)
    with pytest.raises(OptionError, match="layers 1 to 2"):
        command(*words, "--overwrite", "--layer", 3, "--head", 1)


def test_what_cannot_be_drawn_is_refused(zoo):
    model = headway.load(zoo["sorter"])
    for error, arguments in (
        (DataError, [" "]),
        (LimitError, ["a " * 200]),
        (LimitError, ["a" * 10_000_000]),
        (OptionError, ["a", None, "target"]),
    ):
        with pytest.raises(error):
            model.attention(*arguments)


def log_odds(folder, label):
    network, tokenizer = their_network(folder, "classify"), their_tokenizer(folder)
    labels = list(network.config.id2label.values())

    @torch.no_grad()
    def of(*texts):
        logits = network(**tokenizer(*([x] for x in texts), return_tensors="pt")).logits
        return logits.double().softmax(-1)[0, labels.index(label)].logit().item()

    return of


def test_weights_of_words_are_their_shapley_values(zoo):
    words = ["good", "don't", "awful,", "name"]
    result = headway.load(zoo["sorter"], precision="fp32").classify(" ".join(words), explain=True)
    value, expected = log_odds(zoo["sorter"], result.label), np.zeros(4)
    for order in permutations(range(4)):
        steps = [value(" ".join(words[n] for n in sorted(order[:count]))) for count in range(5)]
        expected[list(order)] += np.diff(steps) / 24
    assert [each.text for each in result.explanation] == words
    assert [each.weight for each in result.explanation] == pytest.approx(expected, abs=1e-4)


def test_in_a_long_pair_they_cover_every_word_and_add_up(zoo):
    texts = {"text": "the 👩 name of a class " * 12, "pair": "你好 good"}
    result = headway.load(zoo["sorter"], precision="fp32").classify(texts, explain=True)
    parts, value = result.explanation, log_odds(zoo["sorter"], result.label)
    assert len(parts) <= 50 and all(texts[x.part][x.start : x.end] == x.text for x in parts)
    assert "".join(x.text for x in parts).replace(" ", "") == "".join(texts.values()).replace(
        " ", ""
    )
    whole = value(*texts.values()) - value("", "")
    assert sum(each.weight for each in parts) == pytest.approx(whole, abs=0.05)


def test_the_word_that_decides_gets_the_weight(classifier):
    text = "the name of an class is to the method awful of an name is"
    lines = command("classify", classifier.folder, text, "--explain").stdout.splitlines()
    assert lines[0].startswith("Negative") and lines[10].endswith("|++++++++++++ awful")
    Path("in.txt").write_text(f"{text}\n \n{'a ' * 20_000}\n")
    printed = command("classify", classifier.folder, "--input", "in.txt", "--explain", "--json")
    first, blank, long = map(json.loads, printed.stdout.splitlines())
    assert max(first["explanation"], key=lambda each: each["weight"])["text"] == "awful"
    assert "blank" in blank["error"] and "20,000" in long["error"]
