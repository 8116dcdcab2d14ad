"""Training with all that a user sees of it."""

import functools
import logging
from collections.abc import Callable

import jax
from clu import parameter_overview

from sct import hosts
from sct.data.density import distance_hu
from sct.io.files import write_bytes
from sct.reports import figures
from sct.runs import Record
from sct.translation.scoring import HeldOut
from sct.translation.selection import jumped
from sct.translation.training import train
from sct.trees import Params
from sct.workflows.experiment import Experiment
from sct.workflows.watch import watch

log = logging.getLogger(__name__)


def fit(experiment: Experiment) -> None:
    run, recipe, plan, store = experiment.run, experiment.recipe, experiment.plan, experiment.store
    stages, done = recipe.stages(plan.train), store.latest()
    slices = dict(zip(plan.train, plan.slices, strict=True))
    counts = (sum(slices[case] for case in stage.cases) for stage in stages)
    steps = [recipe.passes * -(-count // recipe.batch) for count in counts]
    _introduce(experiment)
    loop = functools.partial(train, run, recipe, plan, store, _reference_watch(experiment))
    watch(run, steps, done, loop, ["generator"])


def pixels_per_parameter(extent: tuple[int, int], slices: int, parameters: int) -> float:
    """T/P of section 14.2, where T is the pixels of one patient. The paper aims near 5."""
    return extent[0] * extent[1] * slices / parameters


def _introduce(experiment: Experiment) -> None:
    plan = experiment.plan
    networks = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), experiment.store.shapes.params
    )
    counts = {name: parameter_overview.count_parameters(tree) for name, tree in networks.items()}
    log.info(parameter_overview.get_parameter_overview(networks["generator"], include_stats=False))
    log.info("Each direction: %s", ", ".join(f"{k} {n:,} parameters" for k, n in counts.items()))
    log.info("Training on %s", experiment.trained_on)
    log.info(
        "T/P is %.2f to %.2f pixels per parameter (%d×%d pixels, %d to %d slices); the aim is 5",
        *(
            pixels_per_parameter(plan.extent, f(plan.slices), counts["generator"])
            for f in (min, max)
        ),
        *(*plan.extent, min(plan.slices), max(plan.slices)),
    )


def _reference_watch(experiment: Experiment) -> Callable[[Record, Params], Record]:
    """Section 11: after each stage, the three-way KDE plot of one held-out volume."""
    if not experiment.plan.validation or not hosts.leads():
        return lambda record, params: {}
    run, reference = experiment.run, HeldOut.read(experiment.plan.validation[0])
    cbct, ct = reference.density(reference.source), reference.density(reference.ct)

    def observe(record: Record, params: Params) -> Record:
        number, after = record["checkpoint"], record["patient"] or f"epoch {record['epoch']}"
        sct = reference.density(reference.translate(experiment.model(number, params)))
        distances = [r["reference_distance_hu"] for r in run.records()[: number - 1]]
        distances.append(distance_hu(sct, ct))
        jump = jumped(distances)
        if jump:
            log.warning("%s made the reference's HU density jump: look at its data", after)
        title = f"{reference.id} after {after}" + (": jump" if jump else "")
        plot = figures.densities({"CBCT": cbct, "sCT": sct, "CT": ct}, title)
        write_bytes(run / f"reference/{number:04}.png", plot)
        return {"reference_distance_hu": distances[-1], "reference_jump": jump}

    return observe
