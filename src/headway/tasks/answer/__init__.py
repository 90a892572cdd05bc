"""Finding the stretch of a context that answers a question."""

from headway.tasks.answer.predict import Answer
from headway.tasks.answer.task import Answering

__all__ = ["Answer", "Answering"]
