"""What differs from task to task. The trainer and the command line know only `Task`."""

from headway.errors import OptionError
from headway.tasks.answer import Answering
from headway.tasks.base import Task, Trainable
from headway.tasks.classify import Classify
from headway.tasks.embed import Embed
from headway.tasks.tag import Tag
from headway.tasks.writing.generate import Generate
from headway.tasks.writing.summarize import Summarize
from headway.tasks.writing.translate import Translate

TASKS: dict[str, Task] = {
    task.name: task
    for task in (Classify(), Generate(), Translate(), Summarize(), Answering(), Tag(), Embed())
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise OptionError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[name]


def trainable_named(name: str) -> Trainable:
    if not isinstance(task := task_named(name), Trainable):
        raise OptionError(f"{name} uses a model as it is, and cannot be trained.")
    return task
