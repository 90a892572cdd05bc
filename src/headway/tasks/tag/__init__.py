"""Finding the named things in a text."""

from headway.tasks.tag.predict import Tagging
from headway.tasks.tag.task import Tag

__all__ = ["Tag", "Tagging"]
