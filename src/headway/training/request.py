"""What a run was asked to do, in a form that can be published and compared."""

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from headway.config import head_width
from headway.errors import DataError, OptionError
from headway.options import Data, TrainOptions, as_path, flag
from headway.tasks.base import Source, Trainable

# Options that do not change what is learned, so a resumed run may have others.
_FREE = {"out", "overwrite", "resume", "save_every", "log_every", "device", "threads", "quiet"}
_FREE |= {"tensorboard", "shard", "checkpoint_activations"}
_MAY_BE_PATHS = {"base", "target", "valid_target", "test_target"}


def check_options(task: Trainable, options: TrainOptions) -> None:
    """Faults that lie between options. Each option has checked its own value."""
    task.check_reading(options)
    if options.width:
        head_width(options.width, options.heads or 1, rotary=options.style != "classic")
    if options.valid is not None and options.valid_fraction:
        raise OptionError("Pass --valid or --valid-fraction, not both.")
    for split in "valid", "test":
        if (
            getattr(options, f"{split}_target")
            and getattr(options, split) is None
            and not options.resume
        ):
            raise OptionError(f"--{split}-target goes with --{split}, which was not given.")
    if options.base == "scratch" and (options.freeze or options.lora):
        raise OptionError("--freeze and --lora keep pretrained weights, and scratch has none.")
    if options.best_by not in (None, *task.higher_is_better):
        raise OptionError(f"--best-by must be one of {', '.join(task.higher_is_better)}.")
    if options.tensorboard and not find_spec("tensorboard"):
        raise OptionError("--tensorboard needs a package that is missing: pip install tensorboard")
    if (options.lr or 0) * (options.weight_decay or 0) >= 1:
        raise OptionError("--lr times --weight-decay must be below 1, or steps erase the weights.")


def read_sources(task: Trainable, data: Data, options: TrainOptions) -> dict[str, Source]:
    sources = {"train": task.read(data, options)}
    task.check_data(sources["train"])
    for split in "valid", "test":
        if (other := getattr(options, split)) is not None:
            target = getattr(options, f"{split}_target")
            if target is None and not _is_path(options.target):
                target = options.target
            its_options = replace(options, target=target, group=None)
            try:
                sources[split] = task.read(other, its_options, like=sources["train"].summary)
            except DataError as error:
                raise DataError(str(error).replace("--target", f"--{split}-target")) from None
            if _form(sources[split]) != _form(sources["train"]):
                raise DataError(f"--{split} must be of the same kind as the training data.")
    return sources


def _form(source: Source) -> tuple[type, bool]:
    return type(source), source.summary.get("unit") == "chat"


def describe(task: Trainable, sources: dict[str, Source], options: TrainOptions) -> dict[str, Any]:
    """Digests stand in for the data, so that no text or path is quoted."""
    return {
        "task": task.name,
        "sha256": {split: source.digest for split, source in sources.items()},
        "options": {
            name: as_path(value).resolve().name
            if name in _MAY_BE_PATHS and _is_path(value)
            else value
            for name, value in options.given().items()
            if name not in _FREE and name not in sources
        },
    }


def paths(options: TrainOptions) -> dict[str, str]:
    """What `describe` leaves out, and a checkpoint needs to find the files again."""
    given = {name: value for name, value in options.given().items() if name in _MAY_BE_PATHS}
    return {
        name: str(as_path(value).absolute()) for name, value in given.items() if _is_path(value)
    }


def _is_path(name: str | int | None) -> bool:
    return isinstance(name, str) and os.path.lexists(os.path.expanduser(name))  # noqa: PTH111


def changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Where a request to resume departs from the saved one."""
    if saved["task"] != now["task"]:
        return [f"the task (was {saved['task']})"]
    found = [
        f"the {split} data"
        for split, digest in now["sha256"].items()
        if digest != saved["sha256"].get(split)
    ]
    for name, value in now["options"].items():
        if value != (before := saved["options"].get(name)):
            found.append(f"{flag(name)} (was {'not given' if before is None else before})")
    return found
