"""The log of a run, for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from headway.errors import OptionError
from headway.options import as_path

type Record = dict[str, Any]  # a line of metrics.jsonl


@contextmanager
def tensorboard(folder: str | None, earlier: list[Record]) -> Iterator[Callable[[Record], None]]:
    """The `earlier` records of a resumed run take the place of all that the folder showed."""
    if folder is None:
        yield lambda record: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(record: Record) -> None:
        for name in record.keys() - {"step"}:
            split = "validation" if name.startswith("valid_") else "train"
            writer.add_scalar(
                f"{split}/{name.removeprefix('valid_')}", record[name], record["step"]
            )

    try:
        writer = SummaryWriter(str(as_path(folder)), purge_step=0, flush_secs=10)
    except OSError as error:
        raise OptionError(f"Cannot write to --tensorboard {folder}: {error.strerror}.") from None
    with writer:
        for record in earlier:
            write(record)
        yield write
