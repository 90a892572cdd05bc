"""How far a run has come, and the rate and examples that go with each step."""

import time

import numpy as np

from headway.tasks.base import Recipe


def learning_rate(recipe: Recipe, step: int, progress: float) -> float:
    """Rises over the warm-up, stays flat, then falls in a line to zero at the end of the budget."""
    warmup = recipe.warmup if recipe.warmup >= 1 else recipe.warmup * recipe.expected_steps
    return recipe.lr * min(1.0, (step + 1) / max(warmup, 1), (1 - progress) / recipe.decay)


class Clock:
    """Time spent by the command, and by those that it resumes."""

    def __init__(self, started: float, minutes: float | None) -> None:
        self.started = started  # on time.monotonic()
        self.limit = minutes * 60 if minutes else float("inf")

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.limit - self.spent


class Pace:
    """Progress by steps or by the clock, whichever is further, leaving time to score and save."""

    def __init__(
        self, clock: Clock, steps: int, progress: float, closing_tokens: float, weights: int
    ) -> None:
        self.clock, self.steps = clock, steps
        self.progress = self.progress_at_start = progress
        self.closing_tokens = closing_tokens
        self.closing_seconds = 0.45 + 5e-8 * weights  # to save, and for Python to exit
        self.began, self.tokens = time.monotonic(), -1
        self.rate = self.left = 0.0  # tokens a second, and seconds
        self.has_time_to_score = True  # once more, before the closing one

    def advance(self, step: int, tokens: int) -> float:
        now = time.monotonic()
        if self.tokens < 0:  # the first step loads kernels, so it says little about the rest
            self.rate, self.began, self.tokens = tokens / (now - self.began), now, 0
        else:
            self.tokens += tokens
            self.rate = self.tokens / max(now - self.began, 1e-6)
        running, to_go = now - self.began, 1 - self.progress_at_start
        closing = (self.closing_tokens + tokens) / self.rate if running else 0.0
        left = self.clock.left - self.closing_seconds - closing
        by_clock = self.progress_at_start + to_go * running / (running + left) if left > 0 else 1.0
        self.has_time_to_score = left > closing
        self.progress = max(self.progress, step / self.steps, by_clock)
        self.left = min(left, (self.steps - step) * tokens / self.rate)
        return self.progress


class Order:
    """Shuffled epochs, end to end. It follows from the seed, so resuming needs only the step."""

    def __init__(self, examples: int, recipe: Recipe) -> None:
        self.examples, self.batch_size, self.seed = examples, recipe.batch_size, recipe.seed
        self.epoch = -1

    def at(self, step: int) -> list[tuple[np.ndarray, float]]:
        """The step's examples with their epoch's jitter; in two parts where an epoch ends."""
        parts, place, end = [], step * self.batch_size, (step + 1) * self.batch_size
        while place < end:
            epoch, first = divmod(place, self.examples)
            if epoch != self.epoch:
                random = np.random.default_rng([self.seed, epoch])
                self.shuffled = np.arange(self.examples, dtype=np.min_scalar_type(self.examples))
                random.shuffle(self.shuffled)
                self.epoch, self.jitter = epoch, random.random()
            chosen = self.shuffled[first : first + end - place].astype(np.int64)
            parts.append((chosen, self.jitter))
            place += len(chosen)
        return parts
