"""Answers beside the right ones."""

from functools import lru_cache

import numpy as np

from headway.data.dataset import Example
from headway.tasks.answer import metrics
from headway.tasks.answer.predict import Answer
from headway.tasks.findings import Case, Findings, excerpt, spread, worst
from headway.text.sentences import sentences

_AROUND = 200  # characters of the context


def findings_of(examples: list[Example], results: list[Answer]) -> Findings:
    references = [[text for text, _ in example.answers] for example in examples]
    pairs = zip(results, references, strict=True)
    exact, f1 = np.array([metrics.marks(each.answer, wanted) for each, wanted in pairs]).T
    confidence = np.array([each.score for each in results])

    def case(place: int) -> Case:
        (question, _, context), result = examples[place], results[place]
        first, last = max(0, (result.start or 0) - _AROUND), (result.end or 0) + _AROUND
        passage = "… " * bool(first) + context[first:last] + " …" * (last < len(context))
        wanted = " / ".join(dict.fromkeys(references[place])) or "(no answer)"
        said = result.answer or "(no answer)"
        return Case(f"{excerpt(question)}\n\n{passage}", excerpt(wanted), said, result.score)

    return Findings(
        *_baseline(examples, references),
        calibration=(confidence, exact > 0),
        mistakes=list(map(case, worst(confidence * (f1 == 0)))),
        samples=list(map(case, spread(len(examples)))),
    )


def _baseline(examples: list[Example], references: list[list[str]]) -> tuple[str, dict[str, float]]:
    """The better of two."""

    @lru_cache(maxsize=16)
    def split(context: str) -> dict[str, set[str]]:
        return {each: set(each.casefold().split()) for each in sentences(context)[0]}

    def nearest(example: Example) -> str | None:
        asked, choices = set(example.text.casefold().split()), split(example.context)
        return max(choices, key=lambda each: len(asked & choices[each]), default=None)

    ways: dict[str, list[str | None]] = {
        "the sentence that shares most words with the question": list(map(nearest, examples)),
        "never an answer": [None] * len(examples),
    }
    scored = ((name, metrics.measure(answers, references)) for name, answers in ways.items())
    return max(scored, key=lambda each: each[1]["f1"])
