"""Scoring a model by the odds that it gives to a text, and what to compare those with."""

import math
from typing import Any

import numpy as np

from headway.options import GenerateOptions
from headway.tasks.findings import Case, Findings

SAMPLES = 4
SAMPLING = GenerateOptions(max_new_tokens=40, seed=0)
SAMPLING_WORK = 2000  # as tokens to score: each step reads all the weights for only a few rows


def likelihood_scores(nats: float, tokens: int, size: int) -> dict[str, Any]:
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "bits_per_byte": nats / math.log(2) / size,
        "tokens": tokens,
        "bytes": size,
    }


def findings_of(counts: np.ndarray, size: int, samples: list[Case]) -> Findings:
    """`counts` are of each token in the scored text, which has `size` bytes."""
    counts = counts[counts > 0]
    nats = float(counts @ np.log(counts.sum() / counts))
    baseline = likelihood_scores(nats, int(counts.sum()), size)
    return Findings("each token by how common it is in this text", baseline, samples=samples)
