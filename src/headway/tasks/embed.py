"""One vector for each text, as sentence-transformers makes it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.documents import Documents
from headway.data.inputs import Inputs, without_blank_rows
from headway.data.labelled import Labelled, read_labelled
from headway.engine import Inference
from headway.errors import DataError, ModelError
from headway.options import Data, DataOptions, EmbedOptions, EvalOptions, LabelOptions
from headway.runtime import Runtime
from headway.tasks.base import Task
from headway.tasks.classify import findings
from headway.tasks.classify.metrics import of_numbers
from headway.tasks.classify.splits import Rows
from headway.tasks.findings import Findings, Scored
from headway.tasks.reading import outputs
from headway.tasks.results import around_faults, write_scored
from headway.text.windows import Windows

_TEXTS_AT_ONCE = 4096


@dataclass
class Embedding:
    embedding: list[float] | None = None
    error: str | None = None


@dataclass
class Similarity:
    similarity: float
    error: str | None = None


class Embed(Task):
    name = "embed"
    result = Embedding
    reads = frozenset({"pair"})

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Labelled:
        pairs = read_labelled(data, replace(options, kind="number"))
        if pairs.pairs is None:
            raise DataError("embed is scored on pairs of texts with a number each. Pass --pair.")
        return pairs

    def check_model(self, config: Config) -> None:
        if config.is_encoder_decoder:
            raise ModelError(
                "An encoder-decoder gives no one vector for a text. "
                "Use a model such as sentence-transformers/all-MiniLM-L6-v2."
            )

    def suits(self, bundle: Bundle) -> bool:
        return "unsupported" not in bundle.info.get("embedding", {})

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        return without_blank_rows(super().inputs(data, options, usage, like), data)

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: EmbedOptions, runtime: Runtime
    ) -> Iterator[Any]:
        if inputs.pairs:
            raise DataError("embed takes one text a row. To join columns, pass --text for each.")
        texts = [inputs.texts[row] for row in inputs.usable(inputs.faults)]
        found = (
            row for part in self._vectors(bundle, texts, usage, runtime) for row in part.tolist()
        )
        return around_faults(len(inputs.texts), inputs.faults, map(Embedding, found))

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: EmbedOptions,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        source = self.read(data, options)
        for line in source.notes:
            runtime.note(line)
        texts = source.texts + (source.pairs or [])
        vectors = torch.cat(list(self._vectors(bundle, texts, usage, runtime)))
        first, second = vectors.double().chunk(2)
        cosines = F.cosine_similarity(first, second)
        if output.output:
            results = map(Similarity, cosines.tolist())
            write_scored(source.table, source.places, source.skipped, results, output)
        counts = {"examples": len(cosines), "skipped": len(source.skipped)}
        found = _findings(source, cosines.numpy()) if output.report else None
        return Scored(counts | _correlations(cosines.numpy(), source), source.summary, found)

    def _vectors(
        self, bundle: Bundle, texts: list[str], usage: EmbedOptions, runtime: Runtime
    ) -> Iterator[Tensor]:
        """A text longer than the window gets the mean of its windows."""
        network, design = bundle.network, bundle.info.get("embedding", {})
        self.check_model(network.config)
        if "unsupported" in design:
            raise ModelError(
                f"This model embeds with {design['unsupported']}, which is unsupported."
            )
        cutter = Windows(bundle.tokenizer, design.get("window", network.config.max_len), False)
        inference = Inference(network, runtime, sum(map(len, texts)) / 4)
        pooling = design.get("pooling", "mean")
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = [(usage.prefix or "") + text for text in texts[first : first + _TEXTS_AT_ONCE]]
            documents = Documents.encode(cutter, part, None)
            found = outputs(inference, documents, None, Tensor.float, pooling)
            yield F.normalize(found) if design.get("normalize") else found


def _correlations(similarities: np.ndarray, source: Labelled) -> dict[str, float]:
    scores = of_numbers(similarities, source.targets)
    return {name: scores[name] for name in ("spearman", "pearson")}


def _findings(source: Labelled, cosines: np.ndarray) -> Findings:
    sides = (
        [set(re.findall(r"\w+", x.casefold())) for x in each]
        for each in (source.texts, source.pairs or [])
    )
    shares = np.array([len(a & b) / (len(a | b) or 1) for a, b in zip(*sides, strict=True)])
    found = Findings("the share of words in common", _correlations(shares, source))
    by_rank = np.sort(source.targets)[cosines.argsort().argsort()]
    return findings.of_numbers(Rows.of(source, source.targets), cosines, found, by_rank)
