"""The report of a training run, or of `eval`."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headway.checkpoint.files import beside
from headway.checkpoint.folder import Bundle
from headway.options import Data, flag
from headway.tasks.findings import Findings
from headway.views import charts
from headway.views.files import render, write_file

_MARK = b'<meta name="generator" content="Headway">'


@dataclass
class Report:
    name: str
    task: str
    command: str
    scores: dict[str, dict[str, Any]]  # by split; the findings are of the first
    data: dict[str, Any]
    findings: Findings
    notes: list[str] = field(default_factory=list)
    trained: Bundle | None = None

    def write(self, path: Path) -> None:
        found, first = self.findings, next(iter(self.scores.values()), {})
        metrics = [name for name, value in first.items() if isinstance(value, float)]
        # A template's variables outlive it, in a cycle, so it gets no weights.
        trained = self.trained and {
            "info": self.trained.info,
            "config": self.trained.network.config,
        }
        page = render(
            "report.html",
            **vars(self) | {"trained": trained},
            first=first,
            metrics=metrics,
            curves=charts.curves(self.trained.history, metrics) if self.trained else [],
            calibration=found.calibration and charts.calibration(*found.calibration),
            scatter=found.numbers and charts.scatter(*found.numbers),
            confusion=found.confusions and charts.Confusion(found.confusions),
            shown=_shown,
        )
        write_file(path, page)


def write_beside(folder: Path, report: Report) -> str:
    """Returns a note. The model is already saved, so nothing here may fail the run."""
    path = beside(folder, ".report.html")
    try:
        if os.path.lexists(path):
            with path.open("rb") as file:
                if _MARK not in file.read(1000):
                    return f"No report: {path} is there, and Headway did not write it."
        report.write(path)
    except Exception as error:
        return f"No report: {error}"
    return f"Report: {path}"


def command_for(words: list[str], data: Data, options: dict[str, Any]) -> str:
    """Data that came from Python goes by a name in capitals."""

    def typed(value: Any, name: str) -> str:
        return str(value) if isinstance(value, str | os.PathLike | int | float) else name.upper()

    words = ["headway", *words, typed(data, "data")]
    for name, value in options.items():
        for each in value if name in ("text", "stop") else [value]:
            words += [flag(name)] if each is True else [flag(name), typed(each, name)]
    return shlex.join(words)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_shown(x)}" for name, x in value.items() if x not in (None, []))
    if isinstance(value, list | tuple):
        return ", ".join("unknown" if each is None else _shown(each) for each in value)
    if isinstance(value, float):
        return f"{value:,.1f}" if 10 <= abs(value) < 1e9 or not value else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
