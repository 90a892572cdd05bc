"""Turning the option dataclasses into a command's flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from headway.options import Options, flag, kind_of


def with_flags[Command: Callable[..., None]](
    *groups: type[Options],
) -> Callable[[Command], Command]:
    """Replace a command's `**options` with a flag for each field of the groups."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group in groups:
            taken = {each.name for each in parameters}
            for declared in (each for each in fields(group) if each.name not in taken):
                shown = typer.Option(
                    flag(declared.name),
                    help=declared.metadata["help"]
                    + f" By default, {declared.default}." * bool(declared.default),
                    rich_help_panel=group.__doc__,
                    show_default=False,
                )
                annotation = Annotated[kind_of(declared) | None, shown]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(
                        declared.name,
                        inspect.Parameter.KEYWORD_ONLY,
                        default=None,
                        annotation=annotation,
                    )
                )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def pick(group: type[Options], options: dict[str, Any]) -> dict[str, Any]:
    """The group's options, checked now so that a mistake does not wait for torch to load."""
    return group.of({each.name: options[each.name] for each in fields(group)}).given()
