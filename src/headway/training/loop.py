"""The training loop."""

import copy
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from headway import kernels
from headway.data.batches import Examples
from headway.errors import ModelError
from headway.nn import Transformer
from headway.runtime import Runtime
from headway.tasks.base import Recipe, Scores, Trainable
from headway.training.checkpoints import Checkpoint
from headway.training.optimizers import Optimizer
from headway.training.progress import Progress, scores_line
from headway.training.schedule import Clock, Order, Pace, learning_rate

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
    ) -> None:
        self.network, self.task, self.splits = network, task, splits
        self.recipe, self.runtime, self.clock = recipe, runtime, clock
        self.optimizer = Optimizer(
            network, recipe.optimizer, recipe.weight_decay, runtime.dtype, recipe.head_rate
        )
        self.average = copy.deepcopy(network) if recipe.averaging else network  # scored and kept
        self.result = {  # the weights that training changes, as they would be saved
            name: weight.data
            for name, weight in self.average.named_parameters()
            if name in self.optimizer.weights
        }
        self.size = sum(weight.numel() for weight in self.result.values())
        self.order, self.checkpoint = Order(len(splits["train"]), recipe), checkpoint
        frozen = [weight for weight in network.parameters() if not weight.requires_grad]
        self.state = State(frozen_sum=sum(weight.flatten()[0].item() for weight in frozen))
        self.also_record: Callable[[dict[str, Any]], None] = lambda record: None

    def run(self, save_every: int | None, display: Progress) -> str:
        """Train. Returns how it ended: finished, stopped early, interrupted or diverged."""
        train = self.splits["train"]
        step_tokens = self.recipe.batch_size * train.tokens / len(train)
        self.network.train()
        with self.optimizer.working_copies(passes=step_tokens / self.runtime.tokens_at_once):
            return self._steps(save_every, display)

    def _steps(self, save_every: int | None, display: Progress) -> str:
        state, recipe = self.state, self.recipe
        scored = sum(self.task.closing_work(*x) for x in self.splits.items() if x[0] != "train")
        weights = sum(weight.numel() for weight in self.network.parameters())
        pace = Pace(self.clock, recipe.steps, state.progress, scored, weights)
        # Having freed one large block, glibc reuses smaller ones rather than mapping each anew.
        torch.empty(31 << 20, dtype=torch.uint8)
        saved_at = time.monotonic()
        with _deferring_ctrl_c() as ctrl_c:
            while state.progress < 1:
                loss, tokens = self.step(learning_rate(recipe, state.step, state.progress))
                if self._diverged(loss):
                    return "diverged"
                state.step += 1
                state.unlogged.append(loss)
                state.progress = pace.advance(state.step, tokens)

                last = state.progress >= 1
                log = last or state.step % recipe.log_every == 0
                recent = state.unlogged if log else state.unlogged[-20:]
                mean = sum(recent) / len(recent)
                display.update(state.step, state.progress, mean, pace.rate, pace.left, log)
                if log:
                    self._log(mean)
                due = state.step % recipe.eval_every == 0 and pace.has_time_to_score
                if "valid" in self.splits and (last or due):
                    scores = self.validate()
                    display.say(f"step {state.step:,}  validation {scores_line(scores)}")
                    if state.validations_without_gain >= recipe.patience and not last:
                        return "stopped early"
                if last:
                    break

                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                if ctrl_c.is_set() or (state.step % save_every == 0 if save_every else overdue):
                    self.save()
                    saved_at = time.monotonic()
                if ctrl_c.is_set():
                    return "interrupted"
        return "finished" if self._healthy() else "diverged"

    def step(self, lr: float) -> tuple[float, int]:
        """One optimizer step, in as many passes as memory needs. Returns its loss and tokens."""
        train, runtime = self.splits["train"], self.runtime
        runtime.seed(self.recipe.seed + 1_000_003 * (self.state.step + 1))  # so dropout resumes too
        batches = [
            batch
            for chosen, jitter in self.order.at(self.state.step)
            for batch in train.batches(chosen, runtime.tokens_at_once, jitter)
        ]
        count = sum(batch.count for batch in batches)  # of the whole step, however it is split
        total = torch.zeros((), device=runtime.device)
        for batch in batches:
            with runtime.autocast():
                loss = self.task.loss(self.network, batch.to(runtime.device), train) / count
            loss.backward()
            total += loss.detach()
        tokens = sum(batch.size for batch in batches)
        if not self.optimizer.step(lr):
            return math.nan, tokens
        if self.recipe.averaging:
            share = min(1.0, 1 / (self.recipe.averaging * (self.state.step + 1)))
            for name, mean in self.result.items():
                mean.lerp_(self.optimizer.weights[name], share)
        return total.item(), tokens

    def validate(self) -> Scores:
        state, metric = self.state, self.recipe.best_by
        with self.average.evaluating():
            scores = self.task.score(self.average, self.splits["valid"], self.runtime)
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
            self.checkpoint.save_kept(self.result)
        self.state.kept_step = self.state.step

    def return_to_kept(self) -> None:
        state = self.state
        if state.kept_step and (state.progress < 1 or state.kept_step < state.step):
            for name, weight in self.checkpoint.load_kept().items():
                self.result[name].copy_(weight)

    def _healthy(self) -> bool:
        norm = kernels.total_norm(list(self.optimizer.weights.values()))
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
        kept = self.checkpoint.load_kept() if self.state.kept_step else {}
        kept = {f"kept.{name}": weight for name, weight in kept.items()}
        self.checkpoint.save_state(self._tensors() | kept, asdict(self.state))

    def restore(self) -> None:
        (tensors, numbers), frozen_sum = self.checkpoint.load_state(), self.state.frozen_sum
        with self.checkpoint.reading():
            self.state = State(**numbers)
            if self.state.frozen_sum != frozen_sum:
                raise ModelError("The base model has changed. Start afresh: --overwrite alone.")
            for name, tensor in self._tensors().items():
                tensor.copy_(tensors[name])
            kept = {name: tensors[f"kept.{name}"] for name in self.result if self.state.kept_step}
        self.checkpoint.save_kept(kept)
        self.clock.started -= self.state.seconds


@contextmanager
def _deferring_ctrl_c() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the step can finish. A second one interrupts."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note_press(*details: Any) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    before = signal.signal(signal.SIGINT, note_press)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
