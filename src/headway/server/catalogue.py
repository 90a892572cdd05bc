"""The models that were named at the start. A request can pick among these, and load no other."""

from starlette.exceptions import HTTPException

from headway.errors import OptionError
from headway.server.served import Served


class Catalogue(dict[str, Served]):
    def __init__(self, models: list[Served]) -> None:
        for model in models:
            if self.setdefault(model.name, model) is not model:
                raise OptionError(f"Two models would go by the name {model.name}. Rename one.")

    def choose(self, name: str | None, task: str | None = None) -> Served:
        """Without a name, the only one that was made for the task, or else that can do it."""
        if name is not None:
            if name not in self:
                raise HTTPException(
                    404, f"There is no such model here. There are: {', '.join(self)}."
                )
            return self[name]
        able = [x for x in self.values() if task is None or task in x.description["tasks"]]
        able = (
            [x for x in able if x.description["tasks"][:1] == [task]]
            or able
            or [*self.values()][:1]
        )
        if able[1:]:
            raise OptionError(f"Say which model: {', '.join(model.name for model in able)}.")
        return able[0]
