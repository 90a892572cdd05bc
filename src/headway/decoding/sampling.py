"""Choosing the next token from its logits."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
from torch import Tensor

from headway.errors import OptionError
from headway.kernels import plain, sent
from headway.options import DecodingOptions

_STORED_AS = {"no_repeat_ngram": "no_repeat_ngram_size"}


@dataclass(frozen=True)
class Sampling:
    """Decoding settings with nothing left open. Fields are named as in generation_config.json."""

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()  # chat models have more than the tokenizer's one
    forced_bos_token_id: tuple[int, ...] = ()  # the first token
    forced_eos_token_id: tuple[int, ...] = ()  # the last, if the limit is reached
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False  # see Beams.can_improve

    @classmethod
    def of(cls, options: DecodingOptions, stored: dict[str, Any], most: int | None = None) -> Self:
        """The options that were given, over the model's stored defaults.

        `most` is what an encoder-decoder can write. Its stored lengths count the start token.
        """
        given = {_STORED_AS.get(name, name): value for name, value in options.given().items()}
        stored = {name: value for name, value in stored.items() if value is not None}
        lengths = {
            f"{end}_new_tokens": stored[f"{end}_length"] - 1
            for end in ("min", "max")
            if most and stored.get(f"{end}_length", 0) > 1
        }
        settings = {k: v for k, v in (lengths | stored | given).items() if k in cls.__annotations__}
        settings |= _way_of_choosing(options, stored)
        least = settings.get("min_new_tokens", 0)
        if least > (limit := settings.get("max_new_tokens", cls.max_new_tokens)):
            if options.max_new_tokens and options.min_new_tokens:
                raise OptionError("--min-new-tokens must not be above --max-new-tokens.")
            settings["max_new_tokens"] = limit = limit if options.max_new_tokens else least
        if most:
            settings["max_new_tokens"] = min(limit, most)
        else:
            settings.pop("forced_bos_token_id", None)  # a prompt has taken the first place
        for name in "suppress_tokens", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id":
            settings[name] = tuple(np.ravel(settings.get(name, [])).tolist())
        words = [ids[0] for ids in stored.get("bad_words_ids", ()) if len(ids) == 1]
        settings["suppress_tokens"] += tuple(set(words) - set(settings["eos_token_id"]))
        return cls(**settings)


def _way_of_choosing(options: DecodingOptions, stored: dict[str, Any]) -> dict[str, Any]:
    """Beams or sampling, never both. What was asked for outranks what is stored."""
    shaped = options.top_k is not None or options.top_p is not None
    sampled = shaped if options.temperature is None else options.temperature > 0
    usual = 1 if stored.get("do_sample") or sampled else stored.get("num_beams", 1)
    beams = options.beams or max(usual, options.n_best or 1)
    if beams > 1 and sampled:
        raise OptionError(
            "--beams and --n-best search, so leave out --temperature, --top-k, --top-p."
        )
    if beams < (options.n_best or 1):
        raise OptionError("--n-best must not be above --beams.")
    greedy = beams > 1 or not (sampled or stored.get("do_sample"))
    return {"num_beams": beams} | ({"temperature": 0.0} if greedy else {})


def constrain(scores: Tensor, settings: Sampling, rows: list[tuple[list[int], list[int]]]) -> None:
    """In place, on `[rows, vocabulary]`. Each row has its prompt and the tokens that followed."""

    def places_of(tokens: Sequence[Collection[int]]) -> tuple[Tensor, Tensor]:
        """The row and the column of each of each row's tokens."""
        owners = np.repeat(np.arange(len(tokens)), list(map(len, tokens)))
        columns = np.fromiter(chain(*tokens), np.int64)
        return sent(owners, scores.device), sent(columns, scores.device)

    if (penalty := settings.repetition_penalty) != 1:
        seen = scores[places := places_of([{*prompt, *generated} for prompt, generated in rows])]
        scores[places] = (seen / penalty).where(seen > 0, seen * penalty)
    if settings.suppress_tokens:
        scores[:, settings.suppress_tokens] = -math.inf
    if size := settings.no_repeat_ngram_size:
        scores[places_of([_would_repeat(x + y, size) for x, y in rows])] = -math.inf
    lengths = [len(generated) for _, generated in rows]
    if min(lengths) < (least := settings.min_new_tokens):
        scores[places_of([settings.eos_token_id * (n < least) for n in lengths])] = -math.inf
    first, last = settings.forced_bos_token_id, settings.forced_eos_token_id
    forced = [last * (n == settings.max_new_tokens - 1) or first * (n == 0) for n in lengths]
    if any(forced):
        scores[(places := places_of(forced))[0]] = -math.inf
        scores[places] = 0


def _would_repeat(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of this size for a second time."""
    if size == 1:
        return tokens
    start, last = tokens[1 - size :], tokens[-1]
    return [
        tokens[end]
        for end in range(size - 1, len(tokens))
        if tokens[end - 1] == last and tokens[end - size + 1 : end] == start
    ]


def choose(
    logits: Tensor, settings: Sampling, draws: list[float], ranking: Any = plain
) -> list[int]:
    """A token for each row of `[rows, vocabulary]`, given a uniform draw from [0, 1) for each.

    As each row brings its own draw, its token does not depend on the other rows.
    """
    if settings.temperature < 1e-5:
        return (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()  # NumPy is quicker
    temperature = min(settings.temperature, 1e30)
    return ranking.sample(logits, draws, temperature, settings.top_k, settings.top_p)
