"""What differs from task to task. The trainer and the command line know only `Task`."""

from headway.errors import OptionError
from headway.tasks.base import Task
from headway.tasks.classify import Classify
from headway.tasks.generate import Generate

TASKS: dict[str, Task] = {"classify": Classify(), "generate": Generate()}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise OptionError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[name]
