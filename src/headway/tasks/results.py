"""Results as rows: printed as JSON, or written beside the input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from headway.data.output import TableWriter
from headway.data.table import Table
from headway.options import OutputOptions


@dataclass
class Unusable:
    """Stands in for the result of a row that could not be read."""

    error: str


def fields_of(result: Any) -> dict[str, Any]:
    """Those that apply to it."""
    if result.error:
        return {"error": result.error}
    always = getattr(result, "ALWAYS", ())
    return {
        name: [vars(x).copy() for x in value] if value and _holds_records(value) else value
        for name, value in vars(result).items()
        if name in always or (value is not None and (value != [] or name == "labels"))
    }


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and is_dataclass(value[0])


def around_faults(rows: int, faults: dict[int, str], results: Iterable[Any]) -> Iterator[Any]:
    """The results of the usable rows, with `Unusable` in the places of the others."""
    remaining = iter(results)
    return (Unusable(faults[row]) if row in faults else next(remaining) for row in range(rows))


def write_scored(
    table: Table,
    places: list[int],
    skipped: list[dict[str, Any]],
    results: Iterable[Any],
    output: OutputOptions,
) -> None:
    """There is a result for each of the rows at these places."""
    reasons, usable = {each["row"]: each["reason"] for each in skipped}, set(places)
    faults = {
        place: reasons.get(number, "the row is empty")
        for place, number in enumerate(table.numbers)
        if place not in usable
    }
    writer = ResultWriter(output)
    for row, result in zip(
        table.rows, around_faults(len(table.rows), faults, results), strict=True
    ):
        writer.add(row, result)
    writer.finish(table)


class ResultWriter:
    def __init__(self, output: OutputOptions, spill: bool = False) -> None:
        self._writer, self.unusable = TableWriter(output, spill), 0

    def expect(self, table: Table) -> None:
        self._writer.expect(table)

    def add(self, row: Sequence[Any], result: Any) -> None:
        self.unusable += isinstance(result, Unusable)
        self._writer.add(row, {f"predicted_{k}": x for k, x in fields_of(result).items()})

    def finish(self, table: Table) -> str:
        """Write the file, and say what it holds."""
        self._writer.finish(table, last="predicted_error")
        faults = f"; {self.unusable:,} could not be used: see predicted_error" * bool(self.unusable)
        return f"Wrote {self._writer.count:,} rows to {self._writer.options.output}{faults}."
