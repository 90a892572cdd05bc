"""A run from end to end: check, prepare or resume, train, score, save."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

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
from headway.errors import ModelError, OptionError, TrainingFailed
from headway.options import Data, TrainOptions
from headway.runtime import Runtime
from headway.tasks.base import Plan, Task
from headway.training import request
from headway.training.checkpoints import Checkpoint
from headway.training.loop import Trainer
from headway.training.progress import Progress, duration
from headway.training.schedule import Clock

_COMPLETE = ("finished", "stopped early")


class Run:
    def __init__(self, task: Task, data: Data, options: TrainOptions, started: float) -> None:
        self.task, self.data, self.options = task, data, options
        self.runtime, self.clock = Runtime(options), Clock(started, options.minutes)
        self.out = Path(options.out or f"{_stem(data)}-{task.name}").expanduser()
        self.checkpoint = Checkpoint(self.out)
        self.request: dict[str, Any] = {}

    def execute(self) -> Bundle:
        """Train and save the model, or load it if --resume finds the run already finished."""
        request.check_options(self.task, self.options)
        runtime, resume = self.runtime, self.options.resume
        with self.checkpoint.locked(), runtime.active(), runtime.own_random_state():
            if resume and self.checkpoint.has_run:
                plan = self._resume()
            elif resume and (finished := self._finished_model()):
                runtime.note(f"{self.out} has already finished training.")
                return finished
            else:
                plan = self._prepare()
            with torch.enable_grad(), kernels.tuned(plan.recipe.tuned_kernels):
                bundle = self._train(plan)
            return self._save(bundle)

    def _prepare(self) -> Plan:
        options, runtime, checkpoint = self.options, self.runtime, self.checkpoint
        if checkpoint.has_state and not options.overwrite:
            raise ModelError(
                f"{checkpoint.folder} holds an unfinished run. "
                "Pass --resume to continue it, or --overwrite to start afresh."
            )
        check_destination(self.out, options.overwrite)
        sources = request.read_sources(self.task, self.data, options)
        self.request = request.describe(self.task, sources, options)

        tuned, rate = True, math.inf
        if options.minutes:
            tuned = runtime.has_time_to_tune(self.clock.left)
            rate = runtime.training_rate(tuned)
        with checkpoint.new_data() as folder:
            plan = self.task.prepare(
                sources, options, folder, lambda: rate * max(self.clock.left, 0.1), runtime
            )
        # A budget in steps must give the same weights whether or not kernels are compiled yet.
        tuned &= runtime.repays_tuning(plan.recipe.expected_operations, bool(options.minutes))
        plan = replace(plan, recipe=replace(plan.recipe, tuned_kernels=tuned))
        checkpoint.save_run(plan, self.request, options.overwrite)
        return plan

    def _resume(self) -> Plan:
        plan, self.request, overwrite = self.checkpoint.load_run()
        self._require_same(self.request)
        check_destination(self.out, overwrite or self.options.overwrite or bool(self._our_model()))
        self.options = replace(self.options, **self.request["options"])
        self.runtime = Runtime(self.options)
        self.clock = Clock(self.clock.started, self.options.minutes)
        log_every = self.options.log_every or plan.recipe.log_every
        return replace(plan, recipe=replace(plan.recipe, log_every=log_every))

    def _finished_model(self) -> Bundle | None:
        if not holds_model(self.out):
            return None
        try:
            bundle = load_folder(self.out)
            self._require_same(bundle.info)
        except (ModelError, OptionError):
            if self.options.overwrite:
                return None
            raise
        return bundle if bundle.info["outcome"] in _COMPLETE else None

    def _require_same(self, saved: dict[str, Any]) -> None:
        if changed := request.changes(saved, self.task, self.data, self.options):
            raise OptionError(
                f"Cannot resume {self.out}, as something has changed: {', '.join(changed)}. "
                "Change it back, or start afresh with --overwrite in place of --resume."
            )

    def _our_model(self) -> dict[str, Any]:
        """The model folder's headway.json, if it came from this same request."""
        try:
            info = files.read_json(files.current(self.out, "headway.json"))
        except (OSError, ValueError):
            return {}
        return info if info == info | self.request else {}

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
        if not runtime.quiet:
            self._announce(plan, trainer)
        with Progress(runtime.quiet, bool(self.options.log_every)) as display:
            outcome = trainer.run(checkpoint, self.options.save_every, display)

        state = trainer.state
        kept_step = state.step
        if state.kept_scores or outcome == "diverged":
            kept_step = state.kept_step
            network.load_state_dict(trainer.kept, strict=False)
        metrics = {"validation": state.kept_scores} if state.kept_scores else {}
        if outcome in _COMPLETE and "test" in splits:
            metrics["test"] = trainer.score("test")
        settings = {"dropout": plan.config.dropout, "precision": runtime.arithmetic}
        info = self.request | {
            "data": plan.data,
            "recipe": asdict(recipe) | settings,
            "outcome": outcome,
            "steps": state.step,
            "kept_step": kept_step,
            "metrics": metrics,
        }
        return Bundle(network.eval(), plan.tokenizer, info, plan.generation, state.history)

    def _save(self, bundle: Bundle) -> Bundle:
        info, note = bundle.info, self.runtime.note
        if info["outcome"] not in _COMPLETE:
            self._stop_short(bundle)
        save_folder(bundle, self.out)
        self.checkpoint.clear()
        if info["outcome"] == "stopped early":
            note(f"Stopped early: {info['recipe']['patience']} validations brought no gain.")
        if self.clock.left < -1:
            note("Starting, scoring and saving did not fit in --minutes. Allow more time.")
        note(
            f"Saved {self.out}, with the weights of step {info['kept_step']:,} of "
            f"{info['steps']:,}, after {duration(self.clock.spent)}."
        )
        return bundle

    def _stop_short(self, bundle: Bundle) -> NoReturn:
        """Save what there is, though never over an earlier model, and end the run."""
        info, checkpoint = bundle.info, self.checkpoint
        if diverged := info["outcome"] == "diverged":
            checkpoint.clear()  # resuming would only diverge again
        kept = "It had not yet learned anything to keep."
        if info["kept_step"]:
            free = not holds_model(self.out) or self._our_model().get("outcome") == "interrupted"
            save_folder(bundle, place := self.out if free else checkpoint.model)
            kept = f"The last good model, from step {info['kept_step']:,}, is in {place}."
        if diverged:
            raise TrainingFailed(
                f"The loss diverged after {info['steps']:,} steps. Try a rate well below "
                f"--lr {info['recipe']['lr']:g}, a longer --warmup, or --precision fp32. {kept}"
            )
        self.runtime.note(f"Interrupted at step {info['steps']:,}. {kept} Add --resume to go on.")
        raise KeyboardInterrupt

    def _announce(self, plan: Plan, trainer: Trainer) -> None:
        config, recipe, runtime = plan.config, plan.recipe, self.runtime
        weights = sum(weight.numel() for weight in trainer.network.parameters())
        epochs = recipe.expected_steps * recipe.batch_size / len(trainer.splits["train"])
        work = recipe.expected_operations * (1 - trainer.state.progress)
        seconds = min(work / runtime.training_rate(recipe.tuned_kernels), self.clock.left)
        runtime.note(
            f"Model: from scratch, nothing to download; {weights:,} weights: layers "
            f"{config.encoder_layers + config.decoder_layers}, width {config.d_model}, heads "
            f"{config.num_heads}, context {config.max_len}, vocabulary {config.vocab_size:,}\n"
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
    path = Path(os.path.abspath(data))  # noqa: PTH100 (a link keeps its own name)
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
