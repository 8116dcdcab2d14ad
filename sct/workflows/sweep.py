"""Scoring checkpoints on the validation patients (sections 14.4 and 14.5 of the FQGA paper)."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sct import hosts
from sct.data.cases import Case
from sct.errors import InputError
from sct.io.files import read_json, write_bytes, write_json, write_text
from sct.metrics import Scores, flatten, mean_scores
from sct.reports import figures, tables
from sct.reports.terminal import progress_bar
from sct.translation.model import Model
from sct.translation.scoring import HeldOut
from sct.translation.selection import best, plateau
from sct.workflows.experiment import Experiment

log = logging.getLogger(__name__)

# Holding several models spares reading every patient again for each.
MODELS_AT_ONCE = 8
PICTURES, PICTURES_PER_ROW = 10, 6


@dataclass(frozen=True)
class Sweep:
    scores: dict[int, Scores]
    metric: str
    best: int
    table: tables.Table
    curves: bytes
    pictures: bytes
    folder: Path


def sweep(
    experiment: Experiment, first: int | None = None, last: int | None = None, metric: str = ""
) -> Sweep:
    """Scores the checkpoints from `first`, by default the plateau, to `last`."""
    run, saved = experiment.run, experiment.store.candidates()
    if not saved or not experiment.plan.validation:
        raise InputError(f"{run.folder}: has no {'validation patient' if saved else 'checkpoint'}")
    metric = metric or experiment.config["select"]["metric"]
    last = saved[-1] if last is None else min(last, saved[-1])
    if first is None:
        first = plateau([record["generator"] for record in run.records()[: max(1, last)]])
    numbers = [number for number in saved if first <= number <= last]
    if not numbers:
        raise InputError(f"{run.folder}: has checkpoints {saved[0]} to {saved[-1]}, none in range")
    log.info("Scoring checkpoints %d to %d on the validation patients", numbers[0], numbers[-1])
    scores = _scores(experiment, numbers, multiscale=metric == "ms_ssim")
    chosen = best(scores, metric)
    shown = dict.fromkeys([metric, "mae", *tables.PAPER])
    series = {tables.METRICS[m][0]: {n: flatten(s)[m] for n, s in scores.items()} for m in shown}
    result = Sweep(
        scores,
        metric,
        chosen,
        tables.by_row("Checkpoint", scores, dict.fromkeys([metric, "mae", "psnr", "ssim", *shown])),
        figures.curves(series, [chosen]),
        _pictures(experiment, saved, chosen),
        run / f"sweeps/{numbers[0]}-{numbers[-1]}-{metric}",
    )
    hosts.by_leader(lambda: _write(result))
    return result


def _write(sweep: Sweep) -> None:
    write_text(sweep.folder / "scores.csv", tables.to_csv("checkpoint", sweep.scores))
    write_bytes(sweep.folder / "curves.png", sweep.curves)
    write_bytes(sweep.folder / "slices.png", sweep.pictures)


def _scores(experiment: Experiment, numbers: Sequence[int], multiscale: bool) -> dict[int, Scores]:
    """Kept on disk, so that neither a kill nor a second sweep repeats the work."""
    cases = experiment.plan.validation
    files = {number: experiment.run / f"validation/{number:04}.json" for number in numbers}

    def scored(number: int) -> bool:
        return files[number].exists() and (not multiscale or "ms_ssim" in read_json(files[number]))

    def score(models: Mapping[int, Model], case: Case) -> list[Scores]:
        patient, scores = HeldOut.read(case), []
        for model in models.values():
            scores.append(patient.score(patient.translate(model), multiscale))
            advance(hosts.count())
        return scores

    missing = hosts.by_leader(lambda: [number for number in numbers if not scored(number)])
    with progress_bar("Validating", len(missing) * len(cases)) as advance:
        for start in range(0, len(missing), MODELS_AT_ONCE):
            models = {n: experiment.model(n) for n in missing[start : start + MODELS_AT_ONCE]}
            patients = hosts.share_out(cases, functools.partial(score, models))
            for index, number in enumerate(models if hosts.leads() else ()):
                write_json(files[number], mean_scores([scores[index] for scores in patients]))
    means = hosts.by_leader(lambda: [read_json(file) for file in files.values()])
    return dict(zip(numbers, means, strict=True))


def _pictures(experiment: Experiment, saved: Sequence[int], chosen: int) -> bytes:
    """One slice from the first checkpoint to the last, to show too little training and too much."""
    patient, records = HeldOut.read(experiment.plan.validation[0]), experiment.run.records()
    spread = np.linspace(0, len(saved) - 1, PICTURES - 1).round().astype(int)
    images = [("CBCT", patient.middle_slice(patient.source))]
    for number in sorted({chosen, *(saved[index] for index in spread)}):
        title = f"{number} (epoch {records[number - 1]['epoch']})" + ", best" * (number == chosen)
        images.append((title, patient.middle_slice(patient.translate(experiment.model(number)))))
    images.append(("CT", patient.middle_slice(patient.ct)))
    starts = range(0, len(images), PICTURES_PER_ROW)
    return figures.pictures([(patient.id, dict(images[s : s + PICTURES_PER_ROW])) for s in starts])
