"""Entities beside the right ones. One is right if its start, end and label all are."""

import re
from collections import Counter
from typing import Any

import numpy as np

from headway.data.dataset import Example
from headway.tasks.findings import Case, Findings, excerpt, spread, worst
from headway.tasks.tag.predict import Entity, Tagging

_NONE = "(no entity)"
_AROUND = 150  # characters


def scores_of(
    results: list[Tagging], examples: list[Example], names: dict[str, str]
) -> dict[str, Any]:
    """`names` has the model's spelling of each label."""
    said = {(n, x.start, x.end, x.label) for n, each in enumerate(results) for x in each.entities}
    wanted = {(n, a, b, names[x]) for n, each in enumerate(examples) for a, b, x in each.answers}
    counts = [Counter(span[3] for span in spans) for spans in (said & wanted, said, wanted)]

    def scores(right: int, said: int, wanted: int) -> dict[str, float]:
        totals = {"precision": said, "recall": wanted, "f1": (said + wanted) / 2}
        return {name: 100 * right / (total or 1) for name, total in totals.items()}

    classes = {
        label: scores(*(each[label] for each in counts)) | {"examples": counts[2][label]}
        for label in sorted(counts[1] | counts[2])
    }
    return scores(*(each.total() for each in counts)) | {"classes": classes}


def findings_of(results: list[Tagging], examples: list[Example], names: dict[str, str]) -> Findings:
    wanted = {(n, a, b): names[x] for n, each in enumerate(examples) for a, b, x in each.answers}
    said = {(n, x.start, x.end): x for n, each in enumerate(results) for x in each.entities}
    places, confidence = list(said), np.array([entity.score for entity in said.values()])
    right = np.array([wanted.get(place) == entity.label for place, entity in said.items()], bool)

    def listed(number: int, first: int, last: int) -> str:
        text, spans, _ = examples[number]
        return _listed([(text[a:b], label) for a, b, label in spans if a < last and b > first])

    def mistake(index: int) -> Case:
        (number, start, end), entity = places[index], said[places[index]]
        passage = examples[number].text[max(0, start - _AROUND) : end + _AROUND]
        answers = listed(number, start, end), _listed([(entity.text, entity.label)])
        return Case(excerpt(passage), *answers, entity.score)

    def sample(number: int) -> Case:
        shown = excerpt(examples[number].text)
        found = [(x.text, x.label) for x in results[number].entities if x.start < len(shown)]
        return Case(shown, listed(number, 0, len(shown)), _listed(found))

    commonest = max(counts := Counter(wanted.values()), key=counts.__getitem__, default="")
    trivial = [_capitalized(example.text, commonest) for example in examples]
    return Findings(
        "every run of capitalized words, under the commonest label",
        scores_of(trivial, examples, names),
        Counter(
            (wanted.get(place, _NONE), said[place].label if place in said else _NONE)
            for place in wanted | said
        ),
        (confidence, right) if said else None,
        mistakes=list(map(mistake, worst(confidence * ~right))),
        samples=list(map(sample, spread(len(examples)))),
    )


def _listed(entities: list[tuple[str, str]]) -> str:
    return excerpt("\n".join(f"{text} ({label})" for text, label in entities)) or _NONE


def _capitalized(text: str, label: str) -> Tagging:
    shape = re.sub(r"\w+", lambda word: "aA"[word[0][0].isupper()] * len(word[0]), text)
    runs = (run.span() for run in re.finditer("A+( A+)*", shape))
    return Tagging([Entity(text[start:end], label, start, end, 1.0) for start, end in runs])
