"""Giving a text, or a pair of texts, one label, several labels or a number."""

from headway.tasks.classify.predict import Classification, Classifier
from headway.tasks.classify.task import Classify

__all__ = ["Classification", "Classifier", "Classify"]
