"""Training an estimator: learn, calibrate, score and report."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax

from sct import backend, hosts, supervised
from sct.config import flatten
from sct.data.plan import Plan
from sct.data.survey import ct_digests
from sct.io.files import write_json
from sct.qc import scoring, training
from sct.qc.estimator import save_estimator
from sct.reports import figures, qc_figures, qc_tables
from sct.reports.pages import write_page
from sct.runs import Run
from sct.workflows.watch import open_plan, trained_on, watch

log = logging.getLogger(__name__)
COURSES = {"cascade": training.cascade_course, "map": training.map_course}


def train_estimator(run: Run) -> None:
    """The caller holds the run's lock. results.json is written last, and marks the run finished."""
    backend.configure()
    config, plan = run.config(), open_plan(run)
    read, epochs = (
        training.reader(config["data"]["spacing_mm"], run / "cache"),
        config["train"]["epochs"],
    )
    for case in plan.test + plan.validation:  # now, rather than fail after the training
        read(case)
    course = COURSES[config["model"]["estimator"]](config, plan, read)
    provenance = {
        "trained_on": trained_on(config, plan, len(course.trained)),
        "phantoms": plan.phantoms,
        "generators": plan.generators,
        "cts": sorted(set().union(*map(ct_digests, course.trained))),
    }
    log.info("Training on %s", provenance["trained_on"])
    steps = sum(lesson.steps for lesson in course.lessons.values())
    watch(
        run,
        [steps] * epochs,
        supervised.epochs_done(run),
        functools.partial(supervised.train, run, course.lessons, epochs, config["seed"]),
        [f"{name}_loss" for name in course.lessons],
    )
    if not hosts.leads():
        return
    progress = supervised.restore(run, course.lessons)
    params = course.collect({name: each.best for name, each in progress.items()})
    log.info("Calibrating")
    estimator, predicted = training.calibrate(course, params, plan, read, provenance)
    baselines = scoring.Baselines.fit([read(case).mae_hu.copy() for case in plan.train])
    unseen = {
        c.id: baselines.rows(read(c).mae_hu, mae, course.cap_hu) for c, mae in predicted.items()
    }
    tested = {
        case.id: {
            "root": plan.root_of[case.id],
            **scoring.tested_rows(estimator, read(case), baselines),
        }
        for case in plan.test
    }
    records = run.records()
    results = {
        **provenance,
        "epochs": epochs,
        "chosen_epochs": {name: each.epoch.tolist() for name, each in progress.items()},
        "steps": sum(record["steps"] for record in records),
        "training_seconds": sum(record["seconds"] for record in records),
        "parameters": sum(x.size for x in jax.tree.leaves(params)),
        "calibration": dataclasses.asdict(estimator.calibration),
        "validation": scoring.summarise(unseen),
        "test": scoring.summarise(tested) if tested else None,
    }
    (run / "results.json").unlink(missing_ok=True)
    save_estimator(estimator, run / "model")
    _write_report(run, config, plan, results, [f"{name}_loss" for name in course.lessons])
    write_json(run / "results.json", results)
    log.info("See %s", run / "report.html")


def _write_report(
    run: Run, config: Mapping[str, Any], plan: Plan, results: dict[str, Any], losses: list[str]
) -> None:
    shown = results["test"] or results["validation"]
    patients, records = shown["patients"], run.records()
    write_page(
        run / "report.html",
        "qc_training.html",
        title=f"Quality-control training report: {run.folder.name}",
        results=results,
        shown=shown,
        side="test" if plan.test else "calibration",
        apd={name: scores["apd"][2] for name, scores in shown["unsaturated"].items()},
        percentiles=qc_tables.percentiles({"": shown}),
        flags=plan.test and qc_tables.flags({"Test patients": shown}),
        deviations=qc_figures.deviations(
            {
                name: scoring.deviations(patients, key, False)
                for key, name in scoring.PREDICTORS.items()
            }
        ),
        agreement=qc_figures.agreement(
            *(scoring.column(patients, k) for k in ("true_hu", "predicted_hu"))
        ),
        losses=figures.curves(
            {name: {r["epoch"]: r[name] for r in records} for name in losses}, []
        ),
        config=[["Key", "Value"], *flatten(config).items()],
    )
