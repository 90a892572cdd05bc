"""Matching the labels of data to those of a model."""

import numpy as np

from headway.data.labelled import Labelled, label_key
from headway.errors import DataError


def places_among(names: list[str], known: list[str]) -> list[int | None]:
    """Each name's place in `known`, by name and never by position."""
    places = {label_key(name): place for place, name in enumerate(known)}
    places |= {name: place for place, name in enumerate(known)}
    return [places.get(name, places.get(label_key(name))) for name in names]


def targets_for(data: Labelled, known: list[str], whose: str, by_id: bool = False) -> np.ndarray:
    """The data's targets, in terms of the `known` labels.

    With `by_id`, data may also give the numbers that a published model has for its labels.
    """
    if data.kind == "number":
        return data.targets
    places = places_among(data.labels, known)
    if by_id and set(places) == {None}:
        places = places_among(data.labels, [str(number) for number in range(len(known))])
    if strangers := [name for name, at in zip(data.labels, places, strict=True) if at is None]:
        raise DataError(
            f"{data.table.name} has labels that {whose} lacks: {listed(strangers)}. "
            f"Its labels are {listed(known)}. Rename or remove the others."
        )
    if data.kind == "single":
        return np.array(places)[data.targets]
    targets = np.zeros((len(data.targets), len(known)), bool)
    targets[:, np.array(places, int)] = data.targets
    return targets


def check_learnable(data: Labelled) -> None:
    name, count = data.table.name, len(data.texts)
    if data.kind == "number":
        if not np.ptp(data.targets):
            raise DataError(
                f"Every row of {name} has the same number, so there is nothing to learn."
            )
    elif len(data.labels) < (2 if data.kind == "single" else 1):
        raise DataError(
            f"Training needs two labels or more, and {name} has {listed(data.labels) or 'none'}. "
            "If that is the wrong column, pass --target."
        )
    elif data.kind == "single" and count > 20 and len(data.labels) > count / 2:
        raise DataError(
            f"{name} has {len(data.labels):,} labels in {count:,} rows, too many to be classes. "
            "Pass the right --target, --kind number, or the --label-separator between several."
        )


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return ", ".join(repr(name[:40]) for name in names[:8]) + more
