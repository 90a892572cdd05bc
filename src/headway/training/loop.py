"""The training loop."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from headway.data.batches import Examples
from headway.errors import ModelError
from headway.nn import Transformer
from headway.nn.modes import evaluating
from headway.runtime import Runtime, deferring_ctrl_c
from headway.tasks.base import Recipe, Scores, Trainable
from headway.training.checkpoints import Checkpoint
from headway.training.optimizers import Optimizer
from headway.training.passes import Passes
from headway.training.progress import Progress, scores_line
from headway.training.schedule import Clock, Order, Pace, learning_rate
from headway.training.spread import Objective, Replicas

_SECONDS_BETWEEN_SAVES = 60
_BAD_STEPS_TO_DIVERGE = 5
_CHEAP_TO_KEEP = 20_000_000  # weights


@dataclass
class State:
    """With the tensors, all that a resumed run needs."""

    step: int = 0
    progress: float = 0.0  # through the budget, from 0 to 1
    seconds: float = 0.0
    first_loss: float = math.inf
    bad_steps: int = 0
    unlogged: list[float] = field(default_factory=list)  # losses since the last line of the log
    history: list[dict[str, Any]] = field(default_factory=list)
    kept_step: int = 0  # of the best weights; 0 while there are none
    kept_loss: float = math.inf  # their training loss, which decides until there is a validation
    kept_scores: Scores | None = None
    validations_without_gain: int = 0
    frozen_sum: float = 0.0  # of the weights that a resumed run takes from its base again


class Trainer:
    def __init__(
        self,
        network: Transformer,
        task: Trainable,
        splits: dict[str, Examples],
        recipe: Recipe,
        runtime: Runtime,
        clock: Clock,
        checkpoint: Checkpoint,
        spread: Replicas,
        scoring: Runtime,  # where the whole network is
    ) -> None:
        self.network, self.task, self.splits, self.spread = network, task, splits, spread
        self.recipe, self.runtime, self.clock, self.scoring = recipe, runtime, clock, scoring
        self.order, self.checkpoint = Order(len(splits["train"]), recipe), checkpoint
        frozen = [weight for weight in network.parameters() if not weight.requires_grad]
        self.state = State(frozen_sum=sum(weight.flatten()[0].item() for weight in frozen))
        self.team, self.objective = runtime.team, Objective(network, task, splits["train"])
        self.scored = spread.prepare(self.objective, runtime.device)  # and in the end, kept
        self.optimizer = Optimizer(
            network, recipe.optimizer, recipe.weight_decay, runtime.dtype, recipe.head_rate, spread
        )
        self.result = self.optimizer.weights  # those that training changes, as they would be saved
        if recipe.averaging and spread.is_split:
            self.result = {name: weight.clone() for name, weight in self.result.items()}
        elif recipe.averaging:
            self.scored = copy.deepcopy(network)
            self.result = {name: self.scored.get_parameter(name).data for name in self.result}
        self.size = sum(weight.numel() for weight in self.optimizer.parameters.values())
        self.also_record: Callable[[dict[str, Any]], None] = lambda record: None

    def run(self, save_every: int | None, recompute: bool, display: Progress) -> str:
        """Train. Returns how it ended: finished, stopped early, interrupted or diverged."""
        train = self.splits["train"]
        step_tokens = self.recipe.batch_size * train.tokens / len(train) / self.team.size
        self.network.train()
        with self.optimizer.working_copies(passes=step_tokens / self.runtime.tokens_at_once):
            self.passes = Passes(self.objective, self.spread, self.runtime, recompute)
            try:
                return self._steps(save_every, display)
            finally:
                del self.passes  # and with it, DDP's hooks on the weights

    def _steps(self, save_every: int | None, display: Progress) -> str:
        state, recipe = self.state, self.recipe
        closing = self.task.closing_tokens(self.splits)
        weights = sum(weight.numel() for weight in self.network.parameters())
        pace = Pace(self.clock, recipe.steps, state.progress, closing, weights)
        # Having freed one large block, glibc reuses smaller ones rather than mapping each anew.
        torch.empty(31 << 20, dtype=torch.uint8)
        saved_at = time.monotonic()
        with deferring_ctrl_c() as ctrl_c:
            while state.progress < 1:
                loss, tokens = self.step(learning_rate(recipe, state.step, state.progress))
                if self._diverged(loss):
                    return "diverged"
                state.step += 1
                state.unlogged.append(loss)
                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                by_clock = pace.advance(state.step, tokens), pace.has_time_to_score, overdue
                table = self.team.numbers(*by_clock, ctrl_c.is_set())
                # The first process's clock counts.
                state.progress, has_time_to_score, overdue = table[0, :3].tolist()
                interrupted = table[:, 3].any()

                last = state.progress >= 1
                log = last or state.step % recipe.log_every == 0
                recent = state.unlogged if log else state.unlogged[-20:]
                mean = sum(recent) / len(recent)
                display.update(state.step, state.progress, mean, pace.rate, pace.left, log)
                if log:
                    self._log(mean)
                due = state.step % recipe.eval_every == 0 and has_time_to_score
                if "valid" in self.splits and (last or due):
                    scores = self.validate()
                    display.say(f"step {state.step:,}  validation {scores_line(scores)}")
                    if state.validations_without_gain >= recipe.patience and not last:
                        return "stopped early"
                if last:
                    break

                if interrupted or (state.step % save_every == 0 if save_every else overdue):
                    self.save()
                    saved_at = time.monotonic()
                if interrupted:
                    return "interrupted"
        return "finished" if self._healthy() else "diverged"

    def step(self, lr: float) -> tuple[float, int]:
        """One optimizer step. Returns its loss and tokens."""
        seed = self.recipe.seed + 1_000_003 * (self.state.step + 1)  # so dropout resumes too
        loss, tokens = self.passes.run(self.order.at(self.state.step), seed)
        norm = self.optimizer.step(lr)
        if self.recipe.averaging:
            share = min(1.0, 1 / (self.recipe.averaging * (self.state.step + 1)))
            for name, mean in self.result.items():
                mean.lerp_(self.optimizer.weights[name], share)
        return loss.where(norm.isfinite(), math.nan).item(), tokens  # the one wait for the device

    def validate(self) -> Scores:
        state, metric = self.state, self.recipe.best_by
        self.spread.fill(self.scored, self.result)
        with evaluating(self.scored):
            own = self.task.score(self.scored, self.splits["valid"], self.scoring)
        self.spread.empty(self.scored)
        scores = self.team.by_first(lambda: own)  # other machines may round otherwise
        self._record({"step": state.step, **{f"valid_{k}": v for k, v in scores.items()}})
        gain = scores[metric] - state.kept_scores[metric] if state.kept_scores else None
        if gain and not self.task.higher_is_better[metric]:
            gain = -gain
        state.validations_without_gain += 1
        if (gain is None or gain >= 0) and math.isfinite(scores[metric]) and self._healthy():
            self._keep()  # of equal scores, the later has had more training
            state.kept_scores = scores
            if gain != 0:
                state.validations_without_gain = 0
        return scores

    def _record(self, record: dict[str, Any]) -> None:
        self.state.history.append(record)
        self.also_record(record)

    def _log(self, loss: float) -> None:
        state = self.state
        epoch = state.step * self.recipe.batch_size / len(self.splits["train"])
        record = {"step": state.step, "epoch": round(epoch, 3), "loss": loss}
        self._record(record | {"seconds": round(self.clock.spent, 2)})
        state.unlogged = []
        lowest = min(state.kept_loss, state.first_loss)
        wanted = state.kept_scores is None and self.size < _CHEAP_TO_KEEP
        if wanted and loss < lowest and self._healthy():
            self._keep()
            state.kept_loss = loss

    def _keep(self) -> None:
        """On disk, to spare memory. The last step's weights need no copy."""
        if self.state.progress < 1:
            weights = self.spread.collected(self.result)
            self.team.by_first(lambda: self.checkpoint.save_kept(weights))
        self.state.kept_step = self.state.step

    def return_to_kept(self) -> None:
        state = self.state
        if state.kept_step and (state.progress < 1 or state.kept_step < state.step):
            self.spread.hand_out(self._kept(), self.result)

    def _kept(self) -> dict[str, Tensor]:
        return self.checkpoint.load_kept() if self.state.kept_step and self.team.is_first else {}

    def _healthy(self) -> bool:
        norm = self.spread.norm(list(self.optimizer.weights.values()))
        return self.state.bad_steps < 2 and bool(norm.isfinite())  # one may be an outlier

    def _diverged(self, loss: float) -> bool:
        state = self.state
        if state.step == 0:
            state.first_loss = loss
        bad = loss > 2 * state.first_loss + 3  # far worse than a model that has learned nothing
        state.bad_steps = state.bad_steps + 1 if bad else 0
        return not math.isfinite(loss) or state.bad_steps >= _BAD_STEPS_TO_DIVERGE

    def _tensors(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {
            "weights": self.optimizer.weights,
            "optimizer": self.optimizer.state,
        }
        if self.recipe.averaging:
            groups["average"] = self.result
        return {
            f"{group}.{k}": x.detach() for group, named in groups.items() for k, x in named.items()
        }

    def save(self) -> None:
        self.state.seconds = self.clock.spent
        tensors = self.spread.collected(self._tensors())
        tensors |= {f"kept.{name}": weight for name, weight in self._kept().items()}
        self.team.by_first(lambda: self.checkpoint.save_state(tensors, asdict(self.state)))

    def restore(self) -> None:
        tensors: dict[str, Tensor] = {}

        def load() -> State:
            stored, numbers = self.checkpoint.load_state()
            with self.checkpoint.reading():
                if (state := State(**numbers)).frozen_sum != self.state.frozen_sum:
                    raise ModelError("The base model has changed. Start afresh: --overwrite alone.")
                tensors.update({name: stored[name] for name in self._tensors()})
                kept = {name: stored[f"kept.{name}"] for name in self.result if state.kept_step}
            self.checkpoint.save_kept(kept)
            return state

        self.state = self.team.by_first(load)
        with self.checkpoint.reading():
            self.spread.hand_out(tensors, self._tensors())
        self.clock.started -= self.state.seconds
