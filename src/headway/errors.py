"""The errors that Headway raises on purpose. Each message names the cause and the way out."""


class HeadwayError(Exception):
    """Base of them all."""

    is_echo = False  # of an error that another process of the job reports


class OptionError(HeadwayError, ValueError):
    """An option or argument that cannot be used."""


class DataError(HeadwayError):
    """Data that cannot be read or used."""


class LimitError(DataError):
    """Input that is past a stated limit."""


class ModelError(HeadwayError):
    """A model folder or checkpoint that cannot be read or written."""


class TrainingFailed(HeadwayError):
    """A run that began well and could not finish."""
