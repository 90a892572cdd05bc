"""The part of a run that every process does: from a plan to a trained and scored model."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from headway import kernels
from headway.checkpoint.families.family import count_weights
from headway.checkpoint.folder import (
    Bundle,
)
from headway.data.batches import Examples
from headway.nn import Transformer
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks.base import Plan, Trainable
from headway.tasks.findings import Findings
from headway.training import adapters
from headway.training.board import tensorboard
from headway.training.checkpoints import Checkpoint
from headway.training.loop import Trainer
from headway.training.progress import Progress, duration
from headway.training.schedule import Clock
from headway.training.spread import Replicas, Shards

COMPLETE = "finished", "stopped early"


@dataclass
class Fitting:
    learner: Trainable
    plan: Plan
    options: TrainOptions
    runtime: Runtime
    clock: Clock
    checkpoint: Checkpoint
    resuming: bool

    def run(self) -> tuple[Bundle, Findings, Runtime]:
        """The runtime is that of the place where the model ends up."""
        runtime, plan, recipe = self.runtime, self.plan, self.plan.recipe
        with self.checkpoint.reading():
            splits = self.learner.splits(self.checkpoint.data, plan)
        if not runtime.quiet:
            self._announce(plan, len(splits["train"]))
        plan = replace(plan, config=replace(plan.config, dropout=recipe.dropout))
        tuned = recipe.tuned_kernels and runtime.device.type == "cpu"
        if tuned and not kernels.compiled():
            runtime.note("Compiling the CPU kernels. This takes some seconds, once.")
        scoring, findings = self._place_for_whole(plan), Findings()
        with (
            runtime.active(),
            runtime.own_random_state(),
            torch.enable_grad(),
            kernels.tuned(tuned),
        ):
            runtime.seed(recipe.seed)
            bundle = self.learner.start(plan, splits["train"], scoring, self.resuming)
            bundle.network, bundle.history, result = self._fit(bundle.network, splits, scoring)
            bundle.info = plan.info | result | {"task": self.learner.name, "data": plan.data}
            bundle.info["recipe"] = asdict(recipe) | {"precision": runtime.arithmetic}
            if result["outcome"] not in COMPLETE:
                splits.pop("test", None)
            if result["kept_step"]:
                findings = self.learner.conclude(bundle, splits, scoring)
        return bundle, findings, scoring

    @property
    def _shards(self) -> bool:
        return self.options.shard and self.runtime.team.size > 1

    def _place_for_whole(self, plan: Plan) -> Runtime:
        """Weights that would crowd their shards out of a GPU are loaded and scored on the CPU."""
        if self._shards and (device := self.runtime.device).type == "cuda":
            needed = (4 + 16 / self.runtime.team.size) * count_weights(plan.config)
            if needed > 0.8 * torch.cuda.get_device_properties(device).total_memory:
                return Runtime(replace(self.options, device="cpu"), self.runtime.team)
        return self.runtime

    def _fit(
        self, network: Transformer, splits: dict[str, Examples], scoring: Runtime
    ) -> tuple[Transformer, list[dict[str, Any]], dict[str, Any]]:
        """The network to keep, the log, and how the run went."""
        runtime, options, recipe = self.runtime, self.options, self.plan.recipe
        runtime.seed(recipe.seed + 1)
        adapters.freeze(network, recipe.freeze)
        if recipe.lora:
            adapters.add_lora(network, recipe.lora)
        if recipe.new_tokens:
            adapters.free_vocabulary(network)
        spread = (Shards if self._shards else Replicas)(self.runtime.team)
        trainer = Trainer(
            network,
            self.learner,
            splits,
            recipe,
            runtime,
            self.clock,
            self.checkpoint,
            spread,
            scoring,
        )
        if self.resuming:
            trainer.restore()
            runtime.note(f"Resuming from step {trainer.state.step:,}.")
        with (
            tensorboard(self.options.tensorboard, trainer.state.history) as trainer.also_record,
            Progress(runtime.quiet, bool(self.options.log_every)) as display,
        ):
            outcome = trainer.run(options.save_every, options.checkpoint_activations, display)
        state, kept_step = trainer.state, trainer.state.step
        if state.kept_scores or outcome == "diverged":
            kept_step = state.kept_step
            trainer.return_to_kept()
        spread.fill(trainer.scored, trainer.result)
        adapters.make_plain(trainer.scored)
        metrics = {"validation": state.kept_scores} if state.kept_scores else {}
        result = {"outcome": outcome, "steps": state.step, "kept_step": kept_step}
        return trainer.scored.eval(), state.history, result | {"metrics": metrics}

    def _announce(self, plan: Plan, examples: int) -> None:
        config, recipe, runtime = plan.config, plan.recipe, self.runtime
        epochs = recipe.expected_steps * recipe.batch_size / examples
        rate = runtime.training_rate(recipe.tuned_kernels, config.d_model)
        seconds = min(recipe.expected_operations / rate, self.clock.left)
        passes = f" ({epochs:.1f} epochs)" * (epochs > 0.9)  # under one, only a share may be loaded
        origin = plan.info["base"] if plan.base else "from scratch, nothing to download"
        part = f"embeddings and {recipe.freeze} layers frozen, " * bool(recipe.freeze)
        part += f"LoRA of rank {recipe.lora}, " * bool(recipe.lora)
        runtime.note(
            f"Model: {origin}; layers {config.layers}, width {config.d_model}, heads "
            f"{config.num_heads}, context {config.max_len}, vocabulary {config.vocab_size:,}\n"
            f"Recipe: {part}{recipe.optimizer} at {recipe.lr:g}, batch {recipe.batch_size}, "
            f"weight decay {recipe.weight_decay:g}, dropout {recipe.dropout:g}; "
            f"about {recipe.expected_steps:,} steps{passes} and "
            f"{duration(max(seconds, 1))} on {runtime}"
        )
