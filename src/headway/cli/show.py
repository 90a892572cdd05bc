"""Results, scores and data checks, for people to read."""

import os
from collections.abc import Iterator
from typing import Any

_HIDDEN = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160)]}


def visible(text: str) -> str:
    """On one line, and unable to steer the terminal."""
    return text.translate(_HIDDEN)


def discard_output() -> None:
    """Once standard output has failed, so that nothing fails on it again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def table(rows: list[list[Any]]) -> Iterator[str]:
    """Names on the left, and numbers aligned on the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *others in cells:
        aligned = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        yield "  ".join([name.ljust(widths[0]), *aligned]).rstrip()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 10 or not value else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else visible(str(value))


def scores(found: dict[str, Any], title: str) -> str:
    """Any scores by class, then the overall ones beside any baseline."""
    lines = []
    if classes := found.get("classes"):
        rows = [
            [name, *(f"{each[key]:.1f}" for key in ("precision", "recall", "f1")), each["examples"]]
            for name, each in classes.items()
        ]
        lines += [*table([["label", "precision", "recall", "f1", "examples"], *rows]), ""]
    overall = [[name, value] for name, value in found.items() if not isinstance(value, dict)]
    if baseline := found.get("baseline"):
        header = [title, "model", "majority baseline" if classes else "mean baseline"]
        overall = [header, *([name, value, baseline.get(name, "")] for name, value in overall)]
    elif title:
        lines.append(title)
    return "\n".join([*lines, *table(overall)])


def result(task: str, fields: dict[str, Any]) -> str:
    if "error" in fields:
        return f"(not usable: {visible(fields['error'])})"
    forms = {"classify": _classification, "answer": _answer, "tag": _entities, "embed": _vector}
    return forms.get(task, _generation)(fields)


def _classification(fields: dict[str, Any]) -> str:
    if "value" in fields:
        found = [f"{fields['value']:.6g}"]
    else:
        labels = fields.get("labels", [fields["label"]])
        found = [f"{visible(label)}\t{fields['scores'][label]:.4f}" for label in labels]
    return "\n".join(["\t".join(found) or "(no label)", *_weights(fields.get("explanation", []))])


def _weights(parts: list[dict[str, Any]], width: int = 12) -> Iterator[str]:
    """Bars to the right for a word that speaks for the result, and to the left for one against."""
    largest = max((abs(part["weight"]) for part in parts), default=0) or 1
    for part in parts:
        size = round(width * part["weight"] / largest)
        bars = f"{'-' * -size:>{width}}|{'+' * size:<{width}}"
        yield f"{part['weight']:+9.3f} {bars} {visible(part['text'])}"


def _generation(fields: dict[str, Any]) -> str:
    odds = [f"{x['probability']:7.2%}  {x['token']!r}" for x in fields.get("next_tokens", [])]
    best = [f"{x['log_odds']:.4f}\t{x['text']}" for x in fields.get("n_best", [])]
    return "\n".join(odds or best) or fields["text"]


def _answer(fields: dict[str, Any]) -> str:
    found = [fields] * (fields["answer"] is None) + fields.get("n_best", []) or [fields]
    return "\n".join(f"{visible(x['answer'] or '(no answer)')}\t{x['score']:.4f}" for x in found)


def _entities(fields: dict[str, Any]) -> str:
    found = [f"{visible(x['text'])} ({visible(x['label'])})" for x in fields["entities"]]
    return "\t".join(found) or "(no entities)"


def _vector(fields: dict[str, Any]) -> str:
    return " ".join(f"{value:.6g}" for value in fields["embedding"])


def check(report: dict[str, Any]) -> str:
    lists = {name: report.get(name) or [] for name in ("skipped", "conflicts")}
    facts = {name: x for name, x in report.items() if name != "labels" and x is not None}
    facts |= {name: len(found) for name, found in lists.items() if name in report}
    lines = [f"{name:16}{_fact(value)}" for name, value in facts.items() if value != {}]
    if labels := report.get("labels"):
        tags = "kind" not in report  # a text may have many entities
        total = sum(labels.values()) if tags else report["examples"]
        rows = [[name, count, f"{count / total:.1%}"] for name, count in labels.items()]
        lines += ["", *table([["label", "entities" if tags else "examples", "share"], *rows])]
    lines += [""] * any(lists.values())
    for each in lists["skipped"]:
        lines.append(f"Row {each['row']} is skipped: {visible(each['reason'])}.")
    for each in lists["conflicts"]:
        rows_text, answers = ", ".join(map(str, each["rows"])), _fact(each["labels"])
        lines.append(f"Rows {rows_text} have the same text and different labels: {answers}")
    return "\n".join(lines)


def _fact(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_fact(x)}" for name, x in value.items() if x is not None)
    return ", ".join(map(_fact, value)) if isinstance(value, list) else _cell(value)
