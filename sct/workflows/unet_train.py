"""Training a U-Net: learn, score and report."""

import functools
import logging

import jax

from sct import backend, hosts, supervised, trees
from sct.config import flatten
from sct.data.survey import ct_digests
from sct.io.files import write_json
from sct.reports import figures
from sct.reports.pages import write_page
from sct.runs import Run
from sct.translation.lessons import lessons, regressor
from sct.translation.model import Model, load_model, save_model
from sct.workflows.outcomes import assess, data_part, scored_part, summarise
from sct.workflows.watch import open_plan, trained_on, watch

log = logging.getLogger(__name__)


def train_unet(run: Run) -> None:
    """The caller holds the run's lock. results.json is written last, and marks the run finished."""
    backend.configure()
    config, plan = run.config(), open_plan(run)
    epochs, text = config["train"]["epochs"], trained_on(config, plan, len(plan.train))
    start = load_model(config["model"]["pretrained"]) if config["model"]["pretrained"] else None
    if start:
        text += f", after {start.provenance['trained_on']}"
    method = regressor(config, plan, start)
    by_plane = lessons(config, plan, method, start, run / "cache")
    count = sum(x.size for x in jax.tree.leaves(jax.eval_shape(method.init, jax.random.key(0))))
    log.info("Training %s parameters on %s", f"{count * len(by_plane):,}", text)
    watch(
        run,
        [sum(lesson.steps for lesson in by_plane.values())] * epochs,
        supervised.epochs_done(run),
        functools.partial(supervised.train, run, by_plane, epochs, config["seed"]),
        [f"{plane}_loss" for plane in by_plane],
    )
    if not hosts.leads():
        return
    progress, records = supervised.restore(run, by_plane), run.records()
    params = {plane: trees.member(each.best, 0) for plane, each in progress.items()}
    chosen = int(progress["axial"].epoch[0])
    provenance = {"trained_on": text, "phantoms": plan.phantoms, "checkpoint": chosen}
    earlier = start.provenance.get("cts", ()) if start else ()
    learned = {"cts": sorted(set(earlier).union(*map(ct_digests, plan.train)))}
    model = Model(method, plan.extent, plan.spacing_mm, provenance | learned, params)
    validation, test = ([assess(model, c) for c in side] for side in (plan.validation, plan.test))
    results = {
        **provenance,
        "epochs": epochs,
        "steps": sum(record["steps"] for record in records),
        "training_seconds": sum(record["seconds"] for record in records),
        "generator_parameters": count * len(by_plane),
        "validation": summarise(validation)["mean"]["sct"],
        "test": summarise(test) if test else None,
        "flagged": plan.flagged,
    }
    (run / "results.json").unlink(missing_ok=True)
    save_model(model, run / "model")
    curves = {"Validation error": {r["epoch"]: -r["axial_validation"][0] for r in records}}
    if not method.histogram:  # whose loss is not in HU
        curves["Training error"] = {r["epoch"]: r["axial_loss"] for r in records}
    write_page(
        run / "report.html",
        "unet_training.html",
        title=f"Training report: {run.folder.name}",
        results=results,
        losses=figures.curves(curves, [chosen]),
        config=[["Key", "Value"], *flatten(config).items()],
        **data_part(config, plan),
        **scored_part(test or validation, plan),
    )
    write_json(run / "results.json", results)
    log.info("See %s", run / "report.html")
