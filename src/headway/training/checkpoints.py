"""The folder in which a run keeps its encoded data and its state, until the model is saved."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from headway.checkpoint import files
from headway.checkpoint.checksums import file_checksum, save_tensors, tensor_readers
from headway.checkpoint.folder import FORMAT_VERSION
from headway.config import Config
from headway.errors import ModelError, TrainingFailed
from headway.tasks.base import Plan, Recipe
from headway.text.pretrained import restore


class Checkpoint:
    """It lies beside the model folder, not in it, because it holds the tokenized data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data, self.model = self.folder / "data", self.folder / "model"
        self._run, self._state = self.folder / "run.json", self.folder / "state.safetensors"
        self._kept = self.folder / "kept.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The folder goes afterwards, if it has nothing to resume or use."""
        path = self.folder / "headway.lock"
        with files.explaining_failure(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            if not any(self.folder.glob("headway.*")) and any(self.folder.iterdir()):
                raise ModelError(
                    f"{self.folder} is in the way of checkpoints. Choose another --out."
                )
            (self.folder / "headway.txt").write_text(_ABOUT)
            try:
                (lock := FileLock(path)).acquire(timeout=0)
            except Timeout:
                raise ModelError(
                    f"Another run is using {self.folder}. Choose another --out."
                ) from None
            for unfinished in self.folder.glob(".tmp*"):  # what safetensors leaves if it is killed
                unfinished.unlink()
        try:
            yield
        finally:
            if spent := not self.has_state and not self.model.exists():
                self.clear()
            lock.release()
            if spent:
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                    (self.folder / "headway.txt").unlink()
                    self.folder.rmdir()

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    @property
    def has_run(self) -> bool:
        return self._run.exists()

    def clear(self) -> None:
        for path in self._state, self._kept, self._run, *self.folder.glob("*.*.partial"):
            path.unlink(missing_ok=True)
        for folder in self.data, self.model:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def new_data(self) -> Iterator[Path]:
        """A folder for encoded data. An earlier run is discarded only once that has been filled."""
        fresh = self.folder / "data.partial"
        with files.explaining_failure(self.folder):
            shutil.rmtree(fresh, ignore_errors=True)
            fresh.mkdir()
            try:
                yield fresh
                for path in fresh.iterdir():
                    files.flush(path)
                self.clear()
                fresh.rename(self.data)
            finally:
                shutil.rmtree(fresh, ignore_errors=True)

    def save_run(self, plan: Plan, request: dict[str, Any], overwrite: bool) -> None:
        """What was asked for and planned. From here on, the run can be resumed."""
        run = {
            "format_version": FORMAT_VERSION,
            "request": request,
            "overwrite": overwrite,
            "checksums": {path.name: file_checksum(path) for path in self.data.iterdir()},
            "config": asdict(plan.config),
            "recipe": asdict(plan.recipe),
            "data": plan.data,
            "generation": plan.generation,
            "base": plan.base,
            "info": plan.info,
            **plan.tokenizer.state(),
        }
        files.replace_file(self._run, lambda path: files.write_json(path, run))

    def load_run(self) -> tuple[Plan, dict[str, Any], bool]:
        with self.reading():
            run = files.read_json(self._run)
            if run["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{self.folder} was written by a newer Headway. Upgrade.")
            tokenizer = restore(run)
            config, recipe = Config(**run["config"]), Recipe(**run["recipe"])
            plan = Plan(config, tokenizer, recipe, run["data"], run["generation"])
            plan = replace(plan, base=run.get("base"), info=run.get("info", {}))
            asked = {key: run["request"][key] for key in ("task", "sha256", "options")}
            return plan, run["request"] | asked, run["overwrite"]

    def check_data(self) -> None:
        with self.reading():
            for name, written in files.read_json(self._run).get("checksums", {}).items():
                if file_checksum(self.data / name) != written:
                    raise ValueError(f"data/{name} has changed since it was saved")

    def save_state(self, tensors: dict[str, Tensor], numbers: dict[str, Any]) -> None:
        write = partial(save_tensors, tensors, state=json.dumps(numbers))
        with _failing_the_run():
            files.replace_file(self._state, write)

    def save_kept(self, weights: dict[str, Tensor]) -> None:
        """The best weights so far. The state has its own copy, so a crash may damage this one."""
        with _failing_the_run(), files.explaining_failure(self._kept):
            save_file(weights, self._kept)

    def load_kept(self) -> dict[str, Tensor]:
        with self.reading():
            return load_file(self._kept)

    def load_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with self.reading(), safe_open(self._state, "pt") as file:
            tensors = {name: read() for name, read in tensor_readers(file).items()}
            return tensors, json.loads(file.metadata()["state"])

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise ModelError(
                f"{self.folder} is damaged ({error}). Start afresh: --overwrite without --resume."
            ) from error


@contextmanager
def _failing_the_run() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise TrainingFailed(f"{error} --resume goes on from the last checkpoint.") from None


_ABOUT = "An unfinished Headway run keeps its state here. Continue it with --resume.\n"
