"""What the tasks' routes take. Their options come from the one declaration in `options`."""

from dataclasses import fields
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, create_model

from headway.options import USE, kind_of

Item = TypeVar("Item")  # a `type` statement would give each list a schema of its own
Many = Annotated[list[Item], Field(fail_fast=True)]  # or each item of a long list gives an error
Text = Annotated[str, StringConstraints(min_length=0)]  # a constraint has it checked as Unicode
Parts = Annotated[dict[Text, Text], Field(max_length=64)]

_LOCAL = {"context_file"}  # a request never names a file


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Body(Strict):
    model: Text | None = Field(None, description="Which of the server's models, if several could.")


class AttentionBody(Body):
    inputs: Text = Field(description="The text.")
    pair: Text | None = Field(None, description="The second text of a pair.")
    target: Text | None = Field(None, description="What an encoder-decoder writes.")


def body_for(task: str) -> type[Body]:
    one: Any = Text | Parts
    about = "A text or a dict of its parts, or a list of those."
    if task == "generate":
        one, about = (
            Text | Many[Parts] | dict[Text, Many[Parts]],
            "A text or a chat's messages, or a list of those.",
        )
    options: dict[str, Any] = {"inputs": (one | Many[one], Field(description=about))}
    for declared in (each for each in fields(USE[task]) if each.name not in _LOCAL):
        kind = {str: Text, list[str]: Text | Many[Text]}.get(kind_of(declared), kind_of(declared))
        options[declared.name] = kind | None, Field(None, description=declared.metadata["help"])
    return create_model(task.capitalize(), __base__=Body, **options)
