"""A run from end to end: check, prepare or resume, train, score, save."""

import math
import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from headway.checkpoint import files
from headway.checkpoint.families.family import count_weights
from headway.checkpoint.folder import (
    Bundle,
    check_destination,
    holds_model,
    load_folder,
    save_folder,
)
from headway.checkpoint.stored import Stored
from headway.errors import ModelError, OptionError, TrainingFailed
from headway.options import Data, TrainOptions, as_path
from headway.runtime import Runtime, device_for
from headway.tasks import finetuning
from headway.tasks.base import Plan, Source, Trainable
from headway.tasks.findings import Findings
from headway.team import Team, join
from headway.training import request
from headway.training.checkpoints import Checkpoint
from headway.training.fitting import COMPLETE, Fitting
from headway.training.mirror import mirrored
from headway.training.progress import duration
from headway.training.schedule import Clock
from headway.views.report import Report, command_for, write_beside

_FOR_ALL_PROCESSES = (
    "precision",
    "minutes",
    "log_every",
    "save_every",
    "shard",
    "checkpoint_activations",
)


class _Briefing(NamedTuple):
    """What the first process tells the others, which read neither the data nor a checkpoint."""

    learner: Trainable | None  # None if the run has already finished
    options: dict[str, Any]
    request: dict[str, Any]
    resuming: bool


class Run:
    def __init__(self, task: Trainable, data: Data, options: TrainOptions, started: float) -> None:
        request.check_options(task, options)
        self.task, self.data, self.options, self.started = task, data, options, started
        self.out = as_path(options.out or f"{_stem(data)}-{task.name}")
        self.checkpoint = Checkpoint(files.beside(self.out, ".checkpoint"))
        self.may_replace = options.overwrite
        self.team = join(device_for(options))
        self.runtime = Runtime(options, self.team)
        self.request: dict[str, Any] = {}
        self.findings = Findings()

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Read only once, as they may be pipes."""
        return request.read_sources(self.task, self.data, self.options)

    @cached_property
    def learner(self) -> Trainable:
        return self.task.suited_to(self.sources["train"])

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.started, self.options.minutes)

    def execute(self) -> Bundle:
        """Train and save the model, or load it if --resume finds the run already finished."""
        with self.team.failing_together(), ExitStack() as held:
            briefing = self.team.by_first(lambda: self._begin(held))
            if not self.team.is_first:
                self._follow(briefing)
            if briefing.learner is None:
                bundle = load_folder(
                    held.enter_context(mirrored(self.team, self.out, "headway.json", "*"))
                )
            else:
                folder = held.enter_context(
                    mirrored(self.team, self.checkpoint.folder, "run.json", "data/*")
                )
                plan = self.plan if self.team.is_first else self._plan_in(folder)
                context = self.options, self.runtime, self.clock, self.checkpoint
                fitting = Fitting(self.learner, plan, *context, briefing.resuming)
                bundle, self.findings, self.runtime = fitting.run()
                bundle.info = self.request | bundle.info
                self.team.by_first(lambda: self._save(bundle))
        self.runtime.team = Team()  # from here on, each process uses the model as it likes
        return bundle

    def _begin(self, held: ExitStack) -> _Briefing:
        held.enter_context(self.checkpoint.locked())
        if self.options.resume and (self.checkpoint.has_run or self.checkpoint.has_state):
            self.plan = self._resume()
        elif self.options.resume and self._has_finished():
            self.runtime.note(f"{self.out} has already finished training.")
            return _Briefing(None, {}, {}, False)
        else:
            with self.runtime.active(), self.runtime.own_random_state():
                self.plan = self._prepare()
        self._check_room(self.plan)
        given = self.options.given()
        options = {name: given.get(name) for name in _FOR_ALL_PROCESSES}
        return _Briefing(self.learner, options, self.request, self.checkpoint.has_state)

    def _follow(self, briefing: _Briefing) -> None:
        own = {name: getattr(self.options, name) for name in ("device", "threads", "precision")}
        self.options, self.request = TrainOptions.of(own | briefing.options), briefing.request
        self.runtime = Runtime(self.options, self.team)
        if briefing.learner:
            self.learner = briefing.learner

    def _plan_in(self, folder: Path) -> Plan:
        self.checkpoint = Checkpoint(folder)
        return self._as_asked(self.checkpoint.load_run()[0])

    def _as_asked(self, plan: Plan) -> Plan:
        log_every = self.options.log_every or plan.recipe.log_every
        return replace(plan, recipe=replace(plan.recipe, log_every=log_every))

    def _prepare(self) -> Plan:
        options, runtime, checkpoint = self.options, self.runtime, self.checkpoint
        if checkpoint.has_state and not options.overwrite:
            raise ModelError(
                f"{checkpoint.folder} holds an unfinished run. "
                "Pass --resume to continue it, or --overwrite to start afresh."
            )
        for folder in self.out, checkpoint.model:
            check_destination(folder, options.overwrite)
        self.request = request.describe(self.task, self.sources, options)
        for split, source in self.sources.items():
            for line in source.notes:
                runtime.note(line if split == "train" else f"--{split}: {line}")

        tuned, rate = True, math.inf
        if options.minutes:
            tuned = runtime.has_time_to_tune(self.clock.left)
            rate = runtime.training_rate(tuned)

        def operations_left() -> float:
            return rate * max(self.clock.left, 0.1)

        with checkpoint.new_data() as folder:
            plan = self.learner.prepare(self.sources, options, folder, operations_left, runtime)
        if plan.base is None and (options.freeze or options.lora):
            raise OptionError("--freeze and --lora keep pretrained weights. Pass a --base.")
        if plan.base and options.minutes:
            splits = self.learner.splits(checkpoint.data, plan)
            closing = self.learner.closing_tokens(splits)
            plan = finetuning.leaving_time(plan, splits["train"], closing, operations_left())
        finetuning.note_coverage(plan, options, runtime)
        # A budget in steps must give the same weights whether or not kernels are compiled yet.
        tuned &= runtime.repays_tuning(plan.recipe.expected_operations, bool(options.minutes))
        plan = replace(plan, recipe=replace(plan.recipe, tuned_kernels=tuned))
        checkpoint.save_run(
            plan, self.request | {"paths": request.paths(options)}, options.overwrite
        )
        return plan

    def _resume(self) -> Plan:
        plan, saved, overwrite = self.checkpoint.load_run()
        self.checkpoint.check_data()
        self._adopt(saved)
        self.may_replace |= overwrite
        self._check_out()
        return self._as_asked(plan)

    def _has_finished(self) -> bool:
        """With --overwrite too, only the very same request counts, and any other starts afresh."""
        if not holds_model(self.out):
            return False
        if self.options.overwrite:
            self.request = request.describe(self.task, self.sources, self.options)
        else:
            self._adopt(Stored(self.out).info)
        return self._outcome_in_out() in COMPLETE

    def _adopt(self, saved: dict[str, Any]) -> None:
        """Take up an earlier request, with its options for those that were left out."""
        self.options = TrainOptions.of(
            saved["options"] | saved.get("paths", {}) | self.options.given()
        )
        self.runtime = Runtime(self.options, self.team)
        if changed := request.changes(
            saved, request.describe(self.task, self.sources, self.options)
        ):
            raise OptionError(
                f"Cannot resume {self.out}, as something has changed: {', '.join(changed)}. "
                "Change it back, or start afresh with --overwrite in place of --resume."
            )
        self.request = {key: saved[key] for key in ("task", "sha256", "options")}

    def _outcome_in_out(self) -> str | None:
        """How the model folder's run ended, if it came from this same request."""
        with suppress(OSError, ValueError, KeyError):
            info = files.read_json(files.current(self.out, "headway.json"))
            if all(info[key] == value for key, value in self.request.items()):
                return info["outcome"]
        return None

    def _check_out(self) -> None:
        check_destination(self.out, self.may_replace or bool(self._outcome_in_out()))

    def _check_room(self, plan: Plan) -> None:
        needed = 4 * count_weights(plan.config)
        free = shutil.disk_usage(self.out if self.out.exists() else self.checkpoint.folder).free
        if needed > free:
            raise ModelError(
                f"The model takes {needed / 1e6:,.1f} MB, and the disk of {self.out} has "
                f"{free / 1e6:,.1f} MB free. Make room or choose another --out."
            )

    def _save(self, bundle: Bundle) -> None:
        info, note = bundle.info, self.runtime.note
        if info["outcome"] not in COMPLETE:
            self._stop_short(bundle)
        try:
            if holds_model(self.out):  # one may have been put there while we trained
                self._check_out()
            save_folder(bundle, self.out)
        except ModelError as error:
            way_out = "--resume goes on from the last checkpoint."
            with suppress(ModelError):
                save_folder(bundle, self.checkpoint.model)
                way_out = f"The trained model is in {self.checkpoint.model}."
            raise TrainingFailed(f"{error} {way_out}") from None
        self.checkpoint.clear()
        self._report(bundle, self.out)
        if info["outcome"] == "stopped early":
            note(f"Stopped early: {info['recipe']['patience']} validations brought no gain.")
        if self.clock.left < -1:
            note("Starting, scoring and saving did not fit in --minutes. Allow more time.")
        note(
            f"Saved {self.out}, with the weights of step {info['kept_step']:,} of "
            f"{info['steps']:,}, after {duration(self.clock.spent)}."
        )

    def _report(self, bundle: Bundle, folder: Path) -> None:
        info, options = bundle.info, self.options.given()
        options = {name: x for name, x in options.items() if name not in ("overwrite", "resume")}
        command = command_for(["train", self.task.name], self.data, options)
        notes = self.sources["train"].notes
        report = Report(
            folder.resolve().name,
            self.task.name,
            command,
            info["metrics"],
            info["data"],
            self.findings,
            notes,
            bundle,
        )
        self.runtime.note(write_beside(folder, report))

    def _stop_short(self, bundle: Bundle) -> NoReturn:
        """Save what there is, though never over an earlier model, and end the run."""
        info, checkpoint = bundle.info, self.checkpoint
        if diverged := info["outcome"] == "diverged":
            checkpoint.clear()  # resuming would only diverge again
        kept = "It had not yet learned anything to keep."
        if info["kept_step"]:
            free = not holds_model(self.out) or self._outcome_in_out() == "interrupted"
            save_folder(bundle, place := self.out if free else checkpoint.model)
            if free:
                self._report(bundle, place)
            kept = f"The last good model, from step {info['kept_step']:,}, is in {place}."
            kept += " A new run needs --overwrite." * diverged
        if diverged:
            raise TrainingFailed(
                f"The loss diverged after {info['steps']:,} steps. Try a rate well below "
                f"--lr {info['recipe']['lr']:g}, a longer --warmup, or --precision fp32. {kept}"
            )
        self.runtime.note(f"Interrupted at step {info['steps']:,}. {kept} Add --resume to go on.")
        raise KeyboardInterrupt


def _stem(data: Data) -> str:
    if not isinstance(data, str | os.PathLike) or data == "-":
        return "data"
    path = Path(os.path.abspath(as_path(data)))  # noqa: PTH100 (a link keeps its own name)
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
