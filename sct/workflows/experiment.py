"""A run that has been opened for work."""

from dataclasses import dataclass
from typing import Any

from sct import backend
from sct.data.plan import Plan
from sct.errors import about
from sct.qc.critic import critic
from sct.qc.estimator import load_estimator
from sct.runs import Run
from sct.translation.model import Model
from sct.translation.training import Recipe, Store
from sct.trees import Params
from sct.workflows.watch import open_plan, trained_on


@dataclass(frozen=True)
class Experiment:
    run: Run
    config: dict[str, Any]
    recipe: Recipe
    plan: Plan
    store: Store

    @classmethod
    def open(cls, run: Run) -> "Experiment":
        """The caller holds the run's lock."""
        backend.configure()
        config, plan = run.config(), open_plan(run)
        path = config["loss"]["estimator"]
        estimator = load_estimator(path) if path else None
        with about(path):
            recipe = Recipe.from_config(config, estimator and critic(estimator))
        return cls(run, config, recipe, plan, Store(run, recipe, plan))

    @property
    def trained_on(self) -> str:
        return trained_on(self.config, self.plan, len(self.plan.train))

    def model(self, checkpoint: int, params: Params | None = None) -> Model:
        provenance = {
            "trained_on": self.trained_on,
            "phantoms": self.plan.phantoms,
            "checkpoint": checkpoint,
        }
        params = self.store.candidate(checkpoint) if params is None else params
        architecture = self.recipe.gan.architecture
        return Model(architecture, self.plan.extent, self.plan.spacing_mm, provenance, params)
