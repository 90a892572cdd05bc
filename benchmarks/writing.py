"""Generating, translating and summarizing, beside other engines."""

import json
from collections.abc import Callable, Sequence
from os.path import commonprefix
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers

import headway
from benchmarks import peers, texts
from benchmarks.llama import Llama
from benchmarks.process import QUICKEST
from benchmarks.race import Contender, Lap, ceilings, race, show
from headway.checkpoint.stored import Stored
from headway.tasks.writing.metrics import rouge

FP32, TUNED = "transformers", "transformers, tuned"
CT2, LLAMA = "CTranslate2 int8", "llama.cpp Q8_0"
_NEW = 64


def generate(data: Path, folder: Path) -> None:
    for name in "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2":
        _generate_with(name, data, folder)


def _generate_with(name: str, data: Path, folder: Path) -> None:
    tokenizer, config = peers.tokenizer_of(name), Stored(name).config
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    articles = tokenizer(texts.column(data / "bbc_news/test.csv")).input_ids
    short = [tokenizer.decode(ids[:12]) for ids in articles[:16]]
    long = [tokenizer.decode(ids[:1000]) for ids in articles if len(ids) > 1000][:1]
    ours = {x: headway.load(name, precision=x, quiet=True) for x in ("auto", "int8", "fp32")}
    networks = {
        label: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for label, dtype in ((FP32, "float32"), (TUNED, QUICKEST))
    }
    ct2 = peers.ctranslate2_model("Generator", name, folder)
    layers, head = config.layers * config.layer_weights, config.vocab_size * config.d_model

    def compare(title: str, prompts: list[str], new: int, sampling: dict, targets: dict) -> None:
        lengths = {"min_new_tokens": new, "max_new_tokens": new}

        def with_headway(model: headway.Model, items: Sequence) -> list[str]:
            found = model.generate(items, **lengths, **sampling or {"temperature": 0})
            return [each.text for each in found]

        def with_transformers(network: torch.nn.Module, items: Sequence) -> list[str]:
            inputs = tokenizer(items, return_tensors="pt", padding=True)
            found = network.generate(**inputs, **lengths, do_sample=bool(sampling), **sampling)
            return tokenizer.batch_decode(found[:, -new:])

        def with_ct2(items: Sequence) -> list[str]:
            found = ct2.generate_batch(
                [tokenizer.tokenize(text) for text in items],
                **{"min_length": new, "max_length": new, "include_prompt_in_result": False},
                **{f"sampling_{key.replace('_', '')}": x for key, x in sampling.items()},
            )
            return tokenizer.batch_decode([each.sequences_ids[0] for each in found])

        def with_llama(llama: Llama, items: Sequence) -> list[str]:
            return tokenizer.batch_decode(llama.generate(tokenizer(items).input_ids, new, sampling))

        def contender(work: Callable, first: object) -> Contender:
            return Contender(lambda items: work(first, items))

        contenders = {x: contender(with_headway, ours[x]) for x in targets}
        contenders |= {x: contender(with_transformers, networks[x]) for x in targets["auto"]}
        contenders[CT2] = Contender(with_ct2)
        for flash in False, True:  # either may be the quicker
            contenders[flash] = contender(with_llama, Llama(name, folder, len(prompts), flash))
        laps = race(prompts, contenders)
        laps[LLAMA] = max(laps.pop(False), laps.pop(True), key=lambda lap: lap.rate)
        expected = with_headway(ours["fp32"], prompts)

        def quality(lap: Lap) -> str:
            pairs = zip(lap.results, expected, strict=True)
            same = np.mean([len(commonprefix(x)) / len(x[1]) for x in pairs])  # noqa: RUF071
            return "sampled" if sampling else f"as in fp32 for {same:.0%} of the text"

        read = len(tokenizer(prompts[0]).input_ids)
        attention = 2 * config.layers * config.d_model * (read + new) ** 2
        operations = 2 * (layers * (read + new - 1) + head * new) + attention
        limits = ceilings(operations, new * (layers + head) / len(prompts))
        show(
            f"{name}, {title}", laps, "tokens/s", targets, quality, limits, new if new > 1 else read
        )

    targets = {"auto": {FP32: 3}, "int8": {LLAMA: 1.5, CT2: 2}}
    compare("one stream", short[:1], _NEW, {}, targets)
    compare("one stream, sampled", short[:1], _NEW, {"top_k": 50, "top_p": 0.9}, targets)
    compare("16 streams", short, _NEW, {}, {"auto": {TUNED: 2}, "int8": {LLAMA: 1.5, CT2: 1.5}})
    compare("a long prompt", long, 1, {}, {"auto": {TUNED: 1.3}, "int8": {LLAMA: 1.5, CT2: 1.5}})


def beams(data: Path, folder: Path) -> None:
    sources, wanted = (
        (data / f"multi30k/test_2016_flickr.{side}").read_text(encoding="utf-8").splitlines()[:192]
        for side in ("en", "de")
    )
    _search_with(
        "google-t5/t5-small",
        "translation_en_to_de",
        sources,
        lambda model, items: model.translate(items, target_lang="de", no_split=True),
        lambda lap: f"BLEU {sacrebleu.corpus_bleu(lap.results, [wanted]).score:.1f}",
        folder,
    )
    lines = (data / "news_summaries/cnndm_100.jsonl").read_text(encoding="utf-8").splitlines()
    articles = [json.loads(line)["article"] for line in lines[:4]]
    exact = headway.load("facebook/bart-large-cnn", precision="fp32", quiet=True)
    expected = [[each.text] for each in exact.summarize(articles)]
    del exact
    _search_with(
        "facebook/bart-large-cnn",
        "summarization",
        articles,
        headway.Model.summarize,
        lambda lap: f"ROUGE-1 against fp32 {rouge(lap.results, expected)['rouge1']:.1f}",
        folder,
    )


def _search_with(
    name: str, preset: str, inputs: list[str], verb: Callable, quality: Callable, folder: Path
) -> None:
    tokenizer, config = peers.tokenizer_of(name), Stored(name).config
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    settings = dict(network.config.task_specific_params[preset])
    prefix, ct2 = settings.pop("prefix", ""), peers.ctranslate2_model("Translator", name, folder)

    def with_transformers(arrays: dict) -> list[str]:
        found = network.generate(**{k: torch.from_numpy(x) for k, x in arrays.items()}, **settings)
        return [text.strip() for text in tokenizer.batch_decode(found, skip_special_tokens=True)]

    def with_ct2(items: Sequence) -> list[str]:
        found = ct2.translate_batch(
            [tokenizer.convert_ids_to_tokens(tokenizer.encode(prefix + text)) for text in items],
            max_batch_size=32,
            beam_size=settings["num_beams"],
            length_penalty=settings.get("length_penalty", 1),
            min_decoding_length=settings.get("min_length", 1),
            max_decoding_length=settings["max_length"],
            no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
        )
        rows = [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in found]
        return [text.strip() for text in tokenizer.batch_decode(rows, skip_special_tokens=True)]

    models = {x: headway.load(name, precision=x, quiet=True) for x in ("auto", "int8")}
    contenders = {
        x: Contender(lambda items, model=model: [each.text for each in verb(model, items)])
        for x, model in models.items()
    }
    batched = peers.in_sorted_batches(name, 32, with_transformers)
    contenders[FP32] = Contender(lambda items: batched([prefix + text for text in items]))
    laps = race(inputs, contenders | {CT2: Contender(with_ct2)})

    read = np.mean(list(map(len, tokenizer([prefix + text for text in inputs]).input_ids)))
    steps = np.mean(list(map(len, tokenizer(laps["auto"].results).input_ids)))
    square, stack = config.d_model**2, config.decoder_layers
    a_step = stack * (config.layer_weights + 2 * square) + config.vocab_size * config.d_model
    operations = 2 * read * stack * (config.layer_weights + 2 * square) + 8 * steps * a_step
    limits = ceilings(operations, steps * a_step / len(inputs))
    targets = {"auto": {FP32: 3}, "int8": {CT2: 1.5}}
    show(f"{name}, beam 4", laps, "texts/min", targets, quality, limits, 60)
