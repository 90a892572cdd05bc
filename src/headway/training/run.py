"""A run from end to end: check, prepare or resume, train, score, save."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from headway import kernels
from headway.checkpoint import files
from headway.checkpoint.folder import (
    Bundle,
    check_destination,
    holds_model,
    load_folder,
    save_folder,
)
from headway.config import head_width
from headway.errors import ModelError, OptionError, TrainingFailed
from headway.options import Data, TrainOptions, flag
from headway.runtime import Runtime
from headway.tasks.base import Plan, Source, Task
from headway.training.checkpoints import Checkpoint
from headway.training.loop import Trainer
from headway.training.progress import Progress, duration
from headway.training.schedule import Clock

# Options that do not change what is learned, so a resumed run may have others.
_FREE = {"out", "overwrite", "resume", "save_every", "log_every", "device", "threads", "quiet"}
# The shares of a bare matrix product's rate that whole steps reach.
_TUNED_EFFICIENCY, _PLAIN_EFFICIENCY = 0.45, 0.25
_SECONDS_TO_REPAY_LOADING, _SECONDS_TO_REPAY_COMPILING = 3, 30


class Run:
    def __init__(self, task: Task, data: Data, options: TrainOptions, started: float) -> None:
        self.task, self.data, self.options = task, data, options
        self.runtime, self.clock = Runtime(options), Clock(started, options.minutes)
        self.out = Path(options.out or f"{_stem(data)}-{task.name}").expanduser()
        self.checkpoint = Checkpoint(self.out)

    def execute(self) -> Bundle:
        """Train and save the model, or load it if --resume finds the run already finished."""
        self._check_options()
        if not self.options.resume and not self.checkpoint.has_state:
            check_destination(self.out, self.options.overwrite)
        with self.checkpoint.locked():
            if self.options.resume and self.checkpoint.has_run:
                plan = self._resume()
            elif self.options.resume and (finished := self._finished_model()):
                self.runtime.note(f"{self.out} has already finished training.")
                return finished
            else:
                plan = self._prepare()
            runtime = self.runtime
            with runtime.active(), runtime.own_random_state(), torch.enable_grad():
                return self._train(plan)

    def _check_options(self) -> None:
        options = self.options
        if options.width:
            head_width(options.width, options.heads or 1, rotary=options.style != "classic")
        if options.valid is not None and options.valid_fraction:
            raise OptionError("Pass --valid or --valid-fraction, not both.")
        if options.best_by not in (None, *self.task.higher_is_better):
            raise OptionError(f"--best-by must be one of {', '.join(self.task.higher_is_better)}.")
        if (options.lr or 0) * (options.weight_decay or 0) >= 1:
            raise OptionError(
                "--lr times --weight-decay must be below 1, or steps erase the weights."
            )

    def _prepare(self) -> Plan:
        options, runtime, checkpoint = self.options, self.runtime, self.checkpoint
        if checkpoint.has_state and not options.overwrite:
            raise ModelError(
                f"{checkpoint.folder} holds an unfinished run. "
                "Pass --resume to continue it, or --overwrite to start afresh."
            )
        check_destination(self.out, options.overwrite)
        if self.out.exists() and not os.access(self.out, os.W_OK):
            raise ModelError(f"Cannot write to {self.out}. Choose another --out.")
        source = self.task.read(self.data, options)
        self.request = self._request(source)

        tuned, rate = None, math.inf
        if options.minutes:
            tuned = runtime.device.type == "cpu" and (
                self.clock.left > _SECONDS_TO_REPAY_COMPILING
                or (self.clock.left > _SECONDS_TO_REPAY_LOADING and kernels.compiled())
            )
            rate = self._operations_a_second(tuned)
        checkpoint.clear()
        with files.explaining_failure(checkpoint.folder):
            checkpoint.data.mkdir()
            plan = self.task.prepare(
                source, options, checkpoint.data, lambda: rate * max(self.clock.left, 0.1), runtime
            )
        work = plan.recipe.expected_operations
        tuned = runtime.repays_tuning(work) if tuned is None else tuned and work > 1e11
        plan = replace(plan, recipe=replace(plan.recipe, tuned_kernels=tuned))
        checkpoint.save_run(plan, self.request)
        return plan

    def _operations_a_second(self, tuned: bool) -> float:
        efficiency = _TUNED_EFFICIENCY if tuned else _PLAIN_EFFICIENCY
        return efficiency * self.runtime.operations_a_second

    def _resume(self) -> Plan:
        plan, self.request = self.checkpoint.load_run()
        self._require_same(self.request)
        saved = self.request["options"]
        self.options = replace(self.options, **saved | {"valid": None, "test": None})
        self.runtime = Runtime(self.options)
        self.clock = Clock(self.clock.started, self.options.minutes)
        may_replace = self.options.overwrite or self.request["overwrite"] or self._out_is_ours()
        check_destination(self.out, may_replace)
        if self.options.log_every:
            return replace(plan, recipe=replace(plan.recipe, log_every=self.options.log_every))
        return plan

    def _finished_model(self) -> Bundle | None:
        if not holds_model(self.out):
            return None
        try:
            bundle = load_folder(self.out)
            self._require_same(bundle.info)
        except (ModelError, OptionError):
            if not self.options.overwrite:
                raise
            return None
        return bundle if bundle.info["outcome"] in ("finished", "stopped early") else None

    def _request(self, source: Source) -> dict[str, Any]:
        """What was asked for, with nothing that quotes the data or a path."""
        options = {k: v for k, v in self.options.given().items() if k not in _FREE}
        for split in options.keys() & {"valid", "test"}:
            options[split] = "sha256:" + self.task.read(options[split], self.options).digest
        return {
            "task": self.task.name,
            "data_sha256": source.digest,
            "options": options,
            "overwrite": self.options.overwrite,
        }

    def _require_same(self, saved: dict[str, Any]) -> None:
        reading = {name: saved["options"].get(name) for name in ("unit", "encoding", "format")}
        now = self._request(self.task.read(self.data, replace(self.options, **reading)))
        changed = ["the data"] * (now["data_sha256"] != saved["data_sha256"])
        for name, value in now["options"].items():
            if value != (before := saved["options"].get(name)):
                changed.append(f"{flag(name)} (was {'not given' if before is None else before})")
        if changed:
            raise OptionError(
                f"Cannot resume {self.out}, as something has changed: {', '.join(changed)}. "
                "Change it back, or start afresh with --overwrite in place of --resume."
            )

    def _out_is_ours(self) -> bool:
        """Whether the model folder holds what this very run left when it was interrupted."""
        try:
            info = files.read_json(files.current(self.out, "headway.json"))
            return all(info[key] == self.request[key] for key in ("data_sha256", "options"))
        except (OSError, ValueError, KeyError):
            return False

    def _train(self, plan: Plan) -> Bundle:
        runtime, checkpoint, recipe = self.runtime, self.checkpoint, plan.recipe
        with checkpoint.reading():
            splits = {
                split: examples
                for split in ("train", "valid", "test")
                if (examples := self.task.examples(checkpoint.data, split, plan.config))
            }
        runtime.seed(recipe.seed)
        network = self.task.network(plan.config).to(runtime.device)
        trainer = Trainer(network, self.task, splits, recipe, runtime, self.clock)
        if checkpoint.has_state:
            trainer.restore(checkpoint)
            runtime.note(f"Resuming from step {trainer.state.step:,}.")
        self._announce(plan, trainer)

        with kernels.tuned(recipe.tuned_kernels):
            with Progress(runtime.quiet, bool(self.options.log_every)) as display:
                outcome = trainer.run(checkpoint, self.options.save_every, display)
            state, complete = trainer.state, outcome in ("finished", "stopped early")
            if state.kept_scores or (outcome == "diverged" and state.kept_step):
                trainer.use_kept_weights()
            else:
                state.kept_step = 0 if outcome == "diverged" else state.step
            metrics = {"validation": state.kept_scores} if state.kept_scores else {}
            if complete and "test" in splits:
                metrics["test"] = trainer.score("test")

        info = {key: value for key, value in self.request.items() if key != "overwrite"} | {
            "data": plan.data,
            "recipe": asdict(recipe)
            | {"dropout": plan.config.dropout, "precision": runtime.arithmetic},
            "outcome": outcome,
            "steps": state.step,
            "kept_step": state.kept_step,
            "metrics": metrics,
        }
        bundle = Bundle(network.eval(), plan.tokenizer, info, plan.generation, state.history)
        if not complete:
            self._stop_short(bundle, recipe.lr)
        try:
            save_folder(bundle, self.out)
        except ModelError as error:
            raise TrainingFailed(
                f"{error} Then --resume goes on from the last checkpoint."
            ) from None
        checkpoint.clear()
        if outcome == "stopped early":
            runtime.note(f"Stopped early: {recipe.patience} validations in a row brought no gain.")
        runtime.note(
            f"Saved {self.out}, with the weights of step {state.kept_step:,} of {state.step:,}, "
            f"after {duration(self.clock.spent)}."
        )
        return bundle

    def _stop_short(self, bundle: Bundle, lr: float) -> None:
        """Save what there is, though never over an earlier model, and end the run."""
        info, checkpoint = bundle.info, self.checkpoint
        if diverged := info["outcome"] == "diverged":
            checkpoint.clear()
        kept = "It had not yet learned anything to keep."
        if info["kept_step"]:
            unfinished = (
                self._out_is_ours() and load_folder(self.out).info["outcome"] == "interrupted"
            )
            place = self.out if unfinished or not holds_model(self.out) else checkpoint.model
            save_folder(bundle, place)
            kept = f"The last good model, from step {info['kept_step']:,}, is in {place}."
        if diverged:
            raise TrainingFailed(
                f"The loss diverged at step {info['steps'] + 1:,}. Try a rate well below "
                f"--lr {lr:g}, a longer --warmup, or --precision fp32. {kept}"
            )
        self.runtime.note(f"Interrupted at step {info['steps']:,}. {kept} Add --resume to go on.")
        raise KeyboardInterrupt

    def _announce(self, plan: Plan, trainer: Trainer) -> None:
        config, recipe, runtime = plan.config, plan.recipe, self.runtime
        if runtime.quiet:
            return
        weights = sum(weight.numel() for weight in trainer.network.parameters())
        epochs = recipe.expected_steps * recipe.batch_size / len(trainer.splits["train"])
        work = recipe.expected_operations * (1 - trainer.state.progress)
        seconds = min(work / self._operations_a_second(recipe.tuned_kernels), self.clock.left)
        runtime.note(
            f"Model: from scratch, nothing to download; {weights:,} weights: layers "
            f"{config.decoder_layers}, width {config.d_model}, heads {config.num_heads}, "
            f"context {config.max_len}, vocabulary {config.vocab_size:,}\n"
            f"Recipe: {recipe.optimizer} at {recipe.lr:g}, batch {recipe.batch_size}, "
            f"weight decay {recipe.weight_decay:g}, dropout {config.dropout:g}; "
            f"about {recipe.expected_steps:,} steps ({epochs:.1f} epochs) and "
            f"{duration(max(seconds, 1))} on {runtime}"
        )
        if recipe.tuned_kernels and not kernels.compiled():
            runtime.note("Compiling the CPU kernels. This takes some seconds, and only once.")


def _stem(data: Data) -> str:
    if not isinstance(data, str | os.PathLike) or data == "-":
        return "data"
    path = Path(data).resolve()
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
