"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from headway.errors import OptionError
from headway.options import DecodingOptions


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

    @classmethod
    def of(cls, options: DecodingOptions, stored: dict[str, Any]) -> Self:
        """The options that were given, over the model's stored defaults."""
        given = options.given()
        settings = {
            name: value
            for name, value in (stored | given).items()
            if name in cls.__annotations__ and value is not None
        }
        if not stored.get("do_sample") and not given.keys() & {"temperature", "top_k", "top_p"}:
            settings["temperature"] = 0.0
        least = settings.get("min_new_tokens", 0)
        if least > settings.get("max_new_tokens", cls.max_new_tokens):
            if options.max_new_tokens:
                raise OptionError("--min-new-tokens must not be above --max-new-tokens.")
            settings["max_new_tokens"] = least
        for name in "suppress_tokens", "eos_token_id":
            settings[name] = tuple(np.ravel(settings.get(name, [])).tolist())
        return cls(**settings)


def penalize_repeats(logits: Tensor, seen: set[int], penalty: float) -> None:
    """In place, on one row `[vocabulary]`."""
    ids = torch.tensor(list(seen))
    scores = logits[ids]
    logits[ids] = torch.where(scores > 0, scores / penalty, scores * penalty)


def choose(logits: Tensor, settings: Sampling, draws: list[float]) -> list[int]:
    """A token for each row of `[rows, vocabulary]`, given a uniform draw from [0, 1) for each.

    As each row brings its own draw, its token does not depend on the other rows.
    """
    if settings.suppress_tokens:
        logits = logits.index_fill(1, torch.tensor(settings.suppress_tokens), -math.inf)
    if settings.temperature < 1e-5:
        return logits.numpy().argmax(axis=-1).tolist()
    odds = (logits / min(settings.temperature, 1e30)).softmax(dim=-1)
    if settings.top_k or settings.top_p < 1:
        odds *= odds >= _lowest_allowed(odds, settings.top_k, settings.top_p)
    return _reaching(odds, torch.tensor(draws)[:, None]).flatten().tolist()


def _lowest_allowed(odds: Tensor, top_k: int, top_p: float) -> Tensor:
    # NumPy sorts values without their indices, many times faster than torch sorts both.
    falling = torch.from_numpy(np.sort(odds.numpy()))[:, -top_k:].flip(-1)
    return falling.gather(1, _reaching(falling, top_p))


def _reaching(odds: Tensor, share: Tensor | float) -> Tensor:
    """`[rows, 1]`: the first place where the running total reaches this share of the whole."""
    running_total = odds.cumsum(dim=-1)
    wanted = running_total[:, -1:] * share
    return torch.searchsorted(running_total, wanted.clamp(min=1e-30))  # never a place without odds
