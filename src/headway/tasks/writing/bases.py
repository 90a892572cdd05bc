"""What a model that writes starts from: a pretrained one that can spell the data, or a new one."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Any

from headway.checkpoint.stored import Stored
from headway.config import Config
from headway.data.cells import shown
from headway.decoding.generation import check_can_generate
from headway.errors import DataError
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks import sizing
from headway.tasks.finetuning import Start, open_base
from headway.text.learn import frame_with, learn_tokenizer
from headway.text.spelling import unspellable, with_characters
from headway.text.tokenizer import Tokenizer

_MOST_ADDED = 0.1  # of the targets' characters; a model cannot learn a script from a few examples
_MOST_UNSPELLED = 0.01  # of the targets, where the vocabulary cannot grow
_MOST_UNREAD = 0.5  # unknown tokens for each word of the input
_KEPT = "decoder_start_token_id", "eos_token_id", "forced_eos_token_id", "bad_words_ids"
_LONGEST_NEW_WINDOW = 1024


def pretrained(
    name: str, longest: int, options: TrainOptions, runtime: Runtime, why: str = "the default"
) -> Start:
    """Of its decoding settings only the special tokens stay, as the rest suit its old task."""

    def head(stored: Stored) -> Config:
        check_can_generate(stored.config)
        return stored.config

    start = open_base(name, "" if options.base else why, head, longest, options, runtime)
    assert start.stored is not None
    old = start.stored.generation
    generation = {key: old[key] for key in (*_KEPT, "suppress_tokens") if key in old}
    if start.config.is_encoder_decoder:
        generation.setdefault("decoder_start_token_id", start.tokenizer.pad_id)
        for first in start.tokenizer.encode_targets([""], frame=True)[0][:-1]:
            generation["forced_bos_token_id"] = first
    return replace(start, generation=generation)


def able_to_spell(start: Start, sources: list[str], targets: list[str], runtime: Runtime) -> Start:
    """With a token for each character that the base could not write, or a refusal."""
    sample = sources[:: 1 + len(sources) // 1000]
    unknown, spelled = start.tokenizer.unknown_id, start.tokenizer.encode(sample)
    words = " ".join(sample).count(" ") + 1
    if sum(ids.count(unknown) for ids in spelled if unknown is not None) > _MOST_UNREAD * words:
        raise DataError(
            "The base cannot read much of the input, such as its script. Choose a --base that "
            "knows the language, BART or GPT-2, which spell any text, or scratch."
        )
    counts = Counter(chain.from_iterable(targets))
    if not (missing := unspellable(start.tokenizer, counts)):
        return start
    names = ", ".join(map(shown, sorted(missing, key=lambda x: (-counts[x], x))[:8]))
    share = sum(counts[x] for x in missing if x.isalpha()) / counts.total()
    grown = with_characters(start.tokenizer, missing) if share <= _MOST_ADDED else None
    if grown is not None:
        runtime.note(f"Characters added to the vocabulary: {len(missing):,}, such as {names}.")
        config = replace(start.config, vocab_size=max(start.config.vocab_size, len(grown)))
        return replace(start, config=config, tokenizer=grown)
    spoiled = sum(not missing.isdisjoint(target) for target in targets)
    if spoiled > _MOST_UNSPELLED * len(targets):
        raise DataError(
            f"The base cannot write {names}, which {spoiled:,} of the targets have. Choose a "
            "--base that knows their language, BART or GPT-2, which spell any text, or scratch."
        )
    return start


def new_model(
    texts: list[str], examples: int, with_encoder: bool, options: TrainOptions, left: float
) -> Start:
    size = sum(len(text.encode()) for text in texts)
    reading = sizing.plan_reading(options, size, examples, left)
    sample = texts[:: int(1 / reading.sample_share) | 1]  # odd, to take in both sides of pairs
    tokenizer = learn_tokenizer(reading.tokenizer, sample, reading.vocab_size, not with_encoder)
    few = texts[:: len(texts) // 500 | 1]
    tokens = size * sum(map(len, tokenizer.encode(few))) / sum(len(x.encode()) for x in few)
    config, _ = sizing.fit(options, len(tokenizer), tokens, examples, left, with_encoder)
    longest = len(tokenizer.encode([max(texts, key=len)])[0]) * (1 if with_encoder else 2)
    window = options.context_length or min(max(2 * longest, 64), _LONGEST_NEW_WINDOW)
    config = replace(config, max_len=window)
    sizing.check_size(config)
    generation: dict[str, Any] = {"suppress_tokens": never_written(tokenizer)}
    if with_encoder:
        frame_with(tokenizer, end=True)
        generation["decoder_start_token_id"] = tokenizer.start_id
    return Start(config, tokenizer, window, generation=generation)


def never_written(tokenizer: Tokenizer) -> list[int]:
    """Of a learned tokenizer."""
    tokens = tokenizer.pad_id, tokenizer.start_id, tokenizer.unknown_id
    return [token for token in tokens if token is not None]
