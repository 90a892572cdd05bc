"""Training and using models that translate, summarize, complete and chat."""

import json
import random
import textwrap
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from checkpoints import edit_json, their_network, their_tokenizer, write_checkpoint
from conftest import SENTENCES, command, same_weights

import headway
from headway import DataError, ModelError, OptionError
from headway.data.lessons import Lessons
from headway.decoding.generation import Generation, Generator
from headway.tasks import task_named
from headway.tasks.writing.framing import Framing
from headway.training.loop import Trainer

WORDS = dict(
    zip(["name", "class", "method", "object"], ["good", "bad", "great", "awful"], strict=True)
)
QUICK = {"quiet": True, "precision": "fp32"}
TUNING = {"lr": 0.01, "dropout": 0, "valid_fraction": 0, **QUICK}
FACTS = [("the name", "good"), ("a class", "bad and awful"), ("an object", "great")]


def parallel(count, seed=0):
    """Word for word, in the opposite order."""
    draw = random.Random(seed)
    rows = [draw.choices(list(WORDS), k=draw.randint(2, 5)) for _ in range(count)]
    sides = ((row, [WORDS[word] for word in row[::-1]]) for row in rows)
    return [
        {k: " ".join(x).capitalize() + "." for k, x in zip(("en", "de"), both, strict=True)}
        for both in sides
    ]


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    out, shape = tmp_path_factory.mktemp("models") / "en-de", {"layers": 2, "width": 64, "heads": 2}
    options = {"steps": 250, "batch_size": 32, "tokenizer": "word", "test": parallel(30, 1)}
    return headway.train("translate", parallel(1500), out=out, **shape, **options, **QUICK)


def written_by_transformers(folder, prompts, head):
    theirs, tokenizer = their_network(folder, head), their_tokenizer(folder)
    rows = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    skips = [row.input_ids.shape[1] * (head == "generate") for row in rows]
    found = [theirs.generate(**row)[0, skip:] for row, skip in zip(rows, skips, strict=True)]
    return [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in found]


def test_it_learns_to_translate_and_is_scored_as_sacrebleu_scores_it(translator):
    assert translator.metrics["test"]["bleu"] > 80 and translator.metrics["validation"]["chrf"] > 80
    rows = parallel(40, 2)
    scores = headway.load(translator.folder).evaluate(
        "translate", rows, beams=2, output="out.jsonl"
    )
    texts = [
        json.loads(line)["predicted_text"] for line in Path("out.jsonl").read_text().splitlines()
    ]
    assert scores["bleu"] == sacrebleu.corpus_bleu(texts, [[row["de"] for row in rows]]).score
    assert scores["decoding"]["num_beams"] == 2 and scores["examples"] == 40


def test_a_document_keeps_every_sentence_and_its_paragraphs(translator):
    sentences = [row["en"] for row in parallel(12, 3)]
    alone = [each.text for each in translator.translate(sentences)]
    paragraphs = [textwrap.fill(" ".join(part), 50) for part in (sentences[:7], sentences[7:])]
    result = translator.translate("\n\n".join(paragraphs))
    assert result.text == " ".join(alone[:7]) + "\n\n" + " ".join(alone[7:])
    assert result.finish_reason == "stop" and translator.translate(" ").text.strip() == ""

    Path("wrapped.txt").write_text(text := "\n\n".join(paragraphs) + "\n")
    printed = command("translate", translator.folder, "--input", "wrapped.txt").stdout
    assert printed.split() == result.text.split()
    assert list(map(bool, printed.splitlines())) == list(map(bool, text.splitlines()))

    endless = "name class " * 200
    assert translator.translate(endless).tokens > 30
    with pytest.raises(DataError, match="Leave out --no-split"):
        translator.translate(endless, no_split=True)


def test_the_n_best_come_in_order(translator):
    result = translator.translate("Name class. Object method.", n_best=3)
    odds = [each.log_odds for each in result.n_best]
    assert result.n_best[0].text == result.text and odds == sorted(odds, reverse=True)
    assert len({each.text for each in result.n_best}) == 3
    with pytest.raises(OptionError, match="leave out --temperature"):
        translator.translate("Name.", beams=2, temperature=1)


def test_a_language_that_the_model_does_not_know_is_refused(translator):
    assert translator.translate("Name class.", source_lang="English", target_lang="de-DE").text
    with pytest.raises(OptionError, match=r"not translate to fr\. It knows en to de"):
        translator.translate("Name.", target_lang="fr")
    with pytest.raises(ModelError, match="This model translates"):
        translator.summarize("Name.")
    with pytest.raises(ModelError, match="not been trained to translate"):
        headway.load(write_checkpoint("gpt2", "gpt2")).translate("Name.")

    presets = {
        f"translation_en_to_{x}": {"prefix": f"to {x}: ", "max_length": 6} for x in ("de", "fr")
    }
    edit_json(write_checkpoint("t5", "t5") / "config.json", task_specific_params=presets)
    edit_json(write_checkpoint("marian", "marian") / "generation_config.json", max_length=6)
    for name, prefix in ("t5", "to fr: "), ("marian", ">>fra<< "):
        model = headway.load(name)
        expected = model.generate(prefix + "the name", max_new_tokens=5).text.strip()
        assert model.translate("the name", target_lang="French").text == expected
        with pytest.raises(OptionError, match="Choose with --target-lang"):
            model.translate("the name")
        with pytest.raises(OptionError, match="not translate from ru"):
            model.translate("the name", source_lang="ru", target_lang="de")


def test_the_classic_design_is_saved_as_marian():
    rows = [{"source": a, "target": b} for a, b in FACTS]
    options = {
        "style": "classic",
        "layers": 1,
        "width": 32,
        "tokenizer": "word",
        "valid_fraction": 0,
    }
    model = headway.train("translate", rows, out="m", **options, **QUICK)
    prompts, wanted = map(list, zip(*FACTS, strict=True))
    assert [each.text for each in model.translate(prompts)] == wanted
    assert written_by_transformers("m", prompts, "translate") == wanted


@pytest.mark.parametrize(
    ("task", "family", "options"),
    [
        ("translate", "marian", {}),
        ("translate", "gpt2", {}),
        ("summarize", "flan-t5", {"prefix": "of "}),
        ("summarize", "bart", {"lora": 8}),
        ("summarize", "llama", {}),
        ("generate", "t5", {}),
        ("generate", "qwen3", {"lora": 8}),
    ],
)
def test_fine_tuning_teaches_targets_that_stop_here_and_in_transformers(task, family, options):
    rows, base = [{"input": a, "output": b} for a, b in FACTS], write_checkpoint("base", family)
    headway.train(task, rows, base=base, out="m", steps=80, **TUNING | options)
    model, (prompts, wanted) = headway.load("m"), map(list, zip(*FACTS, strict=True))
    results = getattr(model, task)(prompts)
    assert [(x.text, x.finish_reason) for x in results] == [(text, "stop") for text in wanted]
    prompt = json.loads(Path("m/headway.json").read_text())["prompt"]
    framed = [prompt.get("prefix", "") + text + prompt.get("suffix", "") for text in prompts]
    head = "translate" if model.network.encoder else "generate"
    assert written_by_transformers("m", framed, head) == wanted
    if "lora" in options:
        tables = (each.network.decoder.embedding.weight for each in (model, headway.load(base)))
        assert torch.equal(*tables)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
@pytest.mark.parametrize("tokens_at_once", [8, 2048])
def test_the_loss_is_that_of_the_targets_alone_however_it_is_split(family, tokens_at_once):
    model = headway.load(folder := write_checkpoint("m", family))
    theirs = their_network(folder, "translate" if family == "t5" else "generate")
    framing, expected = Framing(model.tokenizer, 0 if family == "t5" else None), 0
    pairs = list(zip(framing.prompts(SENTENCES), framing.targets(SENTENCES[::-1]), strict=True))
    for prompt, target in pairs:
        if family == "gpt2":
            ids, labels = prompt + target, [-100] * len(prompt) + target
        else:
            ids, labels = prompt, target
        expected += theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(target)
    lessons = Lessons.of(framing.lesson(*pair) for pair in pairs)
    batches = list(lessons.batches(np.arange(3), tokens_at_once))
    actual = sum(task_named("summarize").loss(model.network, batch, None) for batch in batches)
    torch.testing.assert_close(actual, expected)
    assert sum(batch.count for batch in batches) == sum(len(target) for _, target in pairs)


def test_characters_that_the_base_cannot_write_are_added_or_refused():
    rows = [{"text": "the name", "summary": "good § name\nof a class Ж"}]
    for family in "t5", "marian":
        write_checkpoint(family, family)
    headway.train("summarize", rows, base="t5", out="m", steps=80, lora=4, **TUNING)
    assert headway.load("m").summarize("the name").text == rows[0]["summary"]
    assert written_by_transformers("m", ["the name"], "translate") == [rows[0]["summary"]]
    for base, target in ("t5", "Привет, мир"), ("marian", "good §"):
        with pytest.raises(DataError, match="The base cannot write"):
            headway.train("translate", [{"en": "a", "ru": target}], base=base, out="n", **TUNING)


@pytest.mark.parametrize("count", [12, 40, 600])
def test_the_end_of_a_long_document_counts_as_much_as_its_start(count, monkeypatch):
    model, read = headway.load(write_checkpoint("m", "bart")), []

    def first_and_last(self, prompts):
        for ids in prompts:
            assert len(ids) <= model.network.config.max_len
            read.append(text := model.tokenizer.decode(ids))
            yield Generation(f"{text.split()[0]} {text.split()[-2]} ends.", 5, "stop")

    monkeypatch.setattr(Generator, "results", first_and_last)
    document = " ".join(
        f"N{number} is the name of the object{number} here." for number in range(count)
    )
    result = model.summarize(document, max_new_tokens=60)
    assert " ".join(read).startswith(document) and result.tokens <= 60
    assert result.text.startswith("N0 ") and f"object{count - 1} " in result.text


def test_long_documents_are_trained_on_and_summarized_by_any_model():
    document = "This is not about anything at all. " * 40 + "The name is great."
    short = {"The name\nis great.": "great name", "The name\nis bad.": "bad name"}
    pairs = (document, "great name"), *short.items(), ("", "x")
    rows = [{"article": text, "summary": summary} for text, summary in pairs]
    for family in "t5", "gpt2":
        base = write_checkpoint(family, family)
        assert headway.load(base).summarize(document, max_new_tokens=8).finish_reason == "length"
        model = headway.train("summarize", rows, base=base, out=f"{family}-m", steps=100, **TUNING)
        scores = model.evaluate("summarize", rows)
        assert scores["rouge1"] > 0 and (scores["examples"], scores["skipped"]) == (3, 1)
        assert [x.text for x in model.summarize(list(short))] == list(short.values())
    Path("a.txt").write_text("The name\nis great.\n")
    assert command("summarize", model.folder, "--input", "a.txt").stdout == "great name\n"
    assert [each.error for each in model.summarize(["a", " "])] == [None, "the text is blank"]


def test_a_chat_is_learned_from_a_base_without_a_template_and_held_in_the_terminal():
    turns = ["Hi", "good", "Why", "bad name"], ["Why", "great"]
    chats = [
        [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(each)]
        for each in turns
    ]
    rows, base = [{"messages": chat} for chat in chats], write_checkpoint("base", "gpt2")
    with pytest.raises(ModelError, match="no chat template"):
        headway.load(base).generate("Hi", chat=True)
    model = headway.train("generate", rows, base=base, out="m", steps=100, **TUNING)
    assert model.generate("Why", chat=True) == Generation(
        "great", model.generate(chats[1]).tokens, "stop"
    )
    assert [each.text for each in model.predict("generate", rows)] == ["bad name", "great"]
    assert command("generate", "m", "--chat", stdin="Hi\n\nWhy\n").stdout == "good\nbad name\n"
    scores = model.evaluate("generate", rows)
    assert scores["loss"] < 0.2 and scores["bytes"] == len("good bad name great ")
    assert model.generate(chats[0] * 30).finish_reason in ("stop", "length")
    assert (
        their_tokenizer("m").apply_chat_template(chats[1], tokenize=False).startswith("User: Why\n")
    )


@pytest.mark.parametrize("options", [{}, {"lora": 8}, {"freeze": 1}])
def test_fine_tuning_on_plain_text(options):
    base = write_checkpoint("base", "gpt2")
    before = headway.load(base).evaluate("generate", SENTENCES)["loss"]
    model = headway.train("generate", SENTENCES, base=base, out="m", steps=80, **TUNING | options)
    assert model.evaluate("generate", SENTENCES)["loss"] < before / 1.5
    if not options:
        assert model.generate("The cat") == Generation(
            " sat on the mat.", model.generate("The cat").tokens, "stop"
        )
        assert written_by_transformers("m", ["The cat"], "generate") == ["sat on the mat."]


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_a_resumed_run_gives_the_same_weights(family, monkeypatch):
    options = {"base": write_checkpoint("base", family), "steps": 8, "save_every": 2, **QUICK}
    rows = [{key: text.lower() for key, text in row.items()} for row in parallel(60)]
    whole, step = headway.train("translate", rows, out="a", **options), Trainer.step

    def failing(self, lr):
        return 1 / 0 if self.state.step == 5 else step(self, lr)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", failing)
        headway.train("translate", rows, out="b", **options)
    resumed = headway.train("translate", rows, out="b", resume=True, quiet=True)
    assert same_weights(whole, resumed) and whole.metrics == resumed.metrics


def test_examples_that_are_too_long_to_score_add_no_bytes():
    model = headway.load(write_checkpoint("t5", "t5"), **QUICK)
    short, long = ({"prompt": x, "completion": "good"} for x in ("the name", "a class " * 3000))
    expected = model.evaluate("generate", [short]) | {"skipped": 2}
    assert model.evaluate("generate", [short, long, long]) == expected


def test_a_base_hands_on_its_prefix_and_those_of_its_own_base():
    def prompt_after(task, rows, base, out, **options):
        headway.train(task, rows, base=base, out=out, steps=1, **options, **QUICK)
        return json.loads(Path(out, "headway.json").read_text())["prompt"]["prefix"]

    presets = {f"translation_en_to_{x}": {"prefix": f"{x}: "} for x in ("de", "fr")}
    edit_json(write_checkpoint("t5", "t5") / "config.json", task_specific_params=presets)
    assert prompt_after("translate", parallel(8), "t5", "de") == "de: "
    french = [{"en": row["en"], "fr": row["de"]} for row in parallel(8)]
    assert prompt_after("translate", french, "de", "fr") == "fr: "
    rows = [{"prompt": a, "completion": b} for a, b in FACTS]
    assert prompt_after("generate", rows, "t5", "first", prefix="is ") == "is "
    assert prompt_after("generate", rows, "first", "second") == "is "
