"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
from typing import Any, Self


class Progress:
    def __init__(self, quiet: bool, lines_asked_for: bool) -> None:
        self.quiet, self.bar = quiet, None
        if not quiet and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self.bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                refresh_per_second=4,
                transient=True,
            )
            self.task = self.bar.add_task("starting", total=1)
        self.logs_lines = lines_asked_for or self.bar is None

    def __enter__(self) -> Self:
        if self.bar:
            self.bar.start()
        return self

    def __exit__(self, *error: Any) -> None:
        if self.bar:
            self.bar.stop()

    def update(
        self, step: int, done: float, loss: float, rate: float, left: float, log: bool
    ) -> None:
        text = f"step {step:,}  loss {loss:.4f}  {rate:,.0f} tokens/s  {duration(left)} left"
        if self.bar:
            self.bar.update(self.task, completed=done, description=text)
        if log and self.logs_lines:
            self.say(text)

    def say(self, text: str) -> None:
        if self.bar:
            self.bar.console.print(text, markup=False, highlight=False)
        elif not self.quiet:
            print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def scores_line(scores: dict[str, float]) -> str:
    shown = {name: value for name, value in scores.items() if isinstance(value, float)}
    return "  ".join(f"{name} {value:.5g}" for name, value in shown.items())
