"""Results as rows: printed as JSON, or written beside the input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from headway.data.output import write_table
from headway.data.table import Table
from headway.options import OutputOptions


@dataclass
class Unusable:
    """Stands in for the result of a row that could not be read."""

    error: str


def fields_of(result: Any) -> dict[str, Any]:
    """Those that apply to it."""
    fields = dict(vars(result))
    if "next_tokens" in fields:
        fields["next_tokens"] = list(map(asdict, fields["next_tokens"])) or None
    return {name: value for name, value in fields.items() if value is not None}


def around_faults(rows: int, faults: dict[int, str], results: Iterable[Any]) -> Iterator[Any]:
    """The results of the usable rows, with `Unusable` in the places of the others."""
    remaining = iter(results)
    return (Unusable(faults[row]) if row in faults else next(remaining) for row in range(rows))


def write_results(table: Table, results: Sequence[Any], output: OutputOptions) -> None:
    """There is a result for each row."""
    rows = list(map(fields_of, results))
    names = sorted(dict.fromkeys(name for row in rows for name in row), key="error".__eq__)
    columns = {f"predicted_{name}": [row.get(name) for row in rows] for name in names}
    write_table(table, columns, output)
