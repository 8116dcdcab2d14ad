"""The end of a run: export the chosen model, score the test patients and write the report."""

import logging
from typing import Any

import jax

from sct.config import flatten
from sct.io.files import write_json
from sct.reports import figures
from sct.reports.pages import write_page
from sct.translation.model import save_model
from sct.translation.selection import plateau
from sct.workflows.experiment import Experiment
from sct.workflows.outcomes import Outcome, assess, data_part, scored_part, summarise
from sct.workflows.sweep import Sweep

log = logging.getLogger(__name__)


def conclude(experiment: Experiment, sweep: Sweep | None) -> None:
    """results.json is written last, and marks the run as finished."""
    run, plan, done = experiment.run, experiment.plan, experiment.store.latest()
    number = sweep.best if sweep else done
    model, records = experiment.model(number), run.records()[:done]
    outcomes = [assess(model, case) for case in plan.test or plan.validation]
    complete = done == len(experiment.recipe.stages(plan.train))
    results = {
        **model.provenance,
        "epochs": experiment.recipe.epochs if complete else None,
        "steps": sum(record["steps"] for record in records),
        "training_seconds": sum(record["seconds"] for record in records),
        "generator_parameters": sum(x.size for x in jax.tree.leaves(model.params)),
        "validation": sweep.scores[number] if sweep else None,
        "test": summarise(outcomes) if plan.test else None,
        "flagged": plan.flagged,
    }
    (run / "results.json").unlink(missing_ok=True)
    save_model(model, run / "model")
    _write_report(experiment, results, sweep, outcomes)
    write_json(run / "results.json", results)
    log.info("Checkpoint %d is the model. See %s", number, run / "report.html")


def _write_report(
    experiment: Experiment, results: dict[str, Any], sweep: Sweep | None, outcomes: list[Outcome]
) -> None:
    run, plan = experiment.run, experiment.plan
    records = run.records()[: experiment.store.latest()]
    level = plateau([record["generator"] for record in records])
    jumps = [record for record in records if record.get("reference_jump")]
    distances = {record["checkpoint"]: record.get("reference_distance_hu") for record in records}
    write_page(
        run / "report.html",
        "gan_training.html",
        title=f"Training report: {run.folder.name}",
        results=results,
        sweep=sweep,
        plateau=level,
        losses=figures.loss_curves(
            [run.read_step_losses(record["checkpoint"]) for record in records], level
        ),
        reference=sweep
        and figures.curves({"Distance (HU)": distances}, [r["checkpoint"] for r in jumps]),
        jumps=[record["patient"] or f"epoch {record['epoch']}" for record in jumps],
        **data_part(experiment.config, plan),
        config=[["Key", "Value"], *flatten(experiment.config).items()],
        **scored_part(outcomes, plan),
    )
