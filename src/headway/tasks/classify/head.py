"""The head that fine-tuning starts with."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from headway.checkpoint.stored import Stored
from headway.engine import Inference
from headway.nn import Transformer
from headway.runtime import Runtime
from headway.tasks.base import Plan
from headway.tasks.classify import fitting
from headway.tasks.classify.examples import Examples
from headway.tasks.classify.labels import listed, places_among
from headway.tasks.reading import outputs

_FIRST_FIT_ROWS, _FIRST_FIT_TOKENS = 3000, 50_000


def start_head(
    network: Transformer, stored: Stored, plan: Plan, train: Examples, runtime: Runtime
) -> None:
    inherited = _inherit_head(network, stored, plan, train, runtime)
    # A squared error has no bound: fitted weights would turn the first steps into large losses.
    if not inherited and plan.config.label_kind != "number":
        _fit_head(network, train, plan, runtime)


def _inherit_head(
    network: Transformer, stored: Stored, plan: Plan, train: Examples, runtime: Runtime
) -> bool:
    before, kind, names = stored.config, plan.config.label_kind, plan.info["labels"]
    if before.head != "labels":
        return False
    places: Sequence[int | None] = [None]  # labels of another kind have none
    if before.label_kind == kind:
        places = [0] if kind == "number" else places_among(names, stored.info["labels"])
    if not inherit_labels(network, stored, places, runtime):
        return False
    scale, shift = train.to_results(kind)
    fitting.Affine(1 / scale, -shift / scale).fold_into(network.head)
    return True


def inherit_labels(
    network: Transformer, stored: Stored, places: Sequence[int | None], runtime: Runtime
) -> bool:
    """Take each label's weights from its place in a base that already knows them all."""
    known = stored.info["labels"]
    if None in places:
        runtime.note(f"The base's labels, {listed(known)}, give way to the data's.")
        return False
    if dropped := [name for place, name in enumerate(known) if place not in places]:
        runtime.note(
            f"The data lacks the base's labels {listed(dropped)}, so the new model does too."
        )
    rows: Any = list(places)
    network.head.projection.load_state_dict({k: x[rows] for k, x in stored.projection().items()})
    return True


def _fit_head(network: Transformer, train: Examples, plan: Plan, runtime: Runtime) -> None:
    recipe = plan.recipe
    affordable = min(_FIRST_FIT_ROWS, recipe.expected_steps * recipe.batch_size // 4 + 2)
    chosen = np.random.default_rng(recipe.seed).permutation(len(train))[:affordable]
    chosen = chosen[: max(2, train.lengths(chosen).cumsum().searchsorted(_FIRST_FIT_TOKENS))]
    inference = Inference(network, runtime, train.lengths(chosen).sum())
    features = outputs(inference, train, chosen, network.head.features).float()
    loss = partial(train.loss, chosen=chosen, kind=plan.config.label_kind)
    fitting.fit_projection(network.head, features, loss)
