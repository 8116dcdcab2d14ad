"""Training from start to finish: plan, train, choose, score and report."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sct import hosts
from sct.config import CHOICES
from sct.errors import InputError
from sct.io.files import read_json, write_bytes
from sct.runs import Run
from sct.workflows.resumption import relocate_inputs

if TYPE_CHECKING:
    from sct.workflows.sweep import Sweep

log = logging.getLogger(__name__)
RESULT_KEYS = ("epochs", "trained_on", "validation", "test")


def train_and_evaluate(config: Mapping[str, Any], workdir: Path) -> dict[str, Any]:
    """Starts or resumes a run, and returns the content of its results.json."""
    run = Run(workdir.absolute())
    with contextlib.ExitStack() as held:
        if hosts.by_leader(lambda: _begin(run, config, held)):
            # The first process concludes alone, and the others learn here how that ended.
            hosts.each(lambda: _train(run, config["family"]))
        return read_json(run / "results.json", *RESULT_KEYS)


def _begin(run: Run, config: Mapping[str, Any], held: contextlib.ExitStack) -> bool:
    """Takes the run's lock, and says whether work is left."""
    if not run.started:
        run.require_compatible(config)
    for key in ("root", "second_root"):
        if (root := config["data"].get(key)) and not run.started and not Path(root).is_dir():
            raise InputError(f"{root}: no such folder (data.{key})")
    held.enter_context(run.locked())
    if run.started:
        held.enter_context(_restore_on_rejection(run))
        config = relocate_inputs(run, config)
    run.require_compatible(config)
    if _finished(run, config):
        log.info("%s has already finished", run.folder)
        return False
    # The rest takes seconds to import, which a finished or refused run should not wait for.
    from sct.workflows.planning import prepare_run

    prepare_run(run, config)
    return True


@contextlib.contextmanager
def _restore_on_rejection(run: Run) -> Iterator[None]:
    """Restore the stored config and plan if a resume is rejected before it adds a checkpoint."""
    paths = [path for path in (run / "config.json", run / "plan.json") if path.exists()]
    contents = {path: path.read_bytes() for path in paths}
    record_count = len(run.records())
    try:
        yield
    except InputError:
        for path, content in contents.items():
            if len(run.records()) <= record_count and path.read_bytes() != content:
                write_bytes(path, content)
        raise


def _train(run: Run, family: str) -> None:
    if family == "qc":
        from sct.workflows.qc_train import train_estimator

        train_estimator(run)
    elif family == "unet":
        from sct.workflows.unet_train import train_unet

        train_unet(run)
    else:
        from sct.workflows import conclude, fit, sweep
        from sct.workflows.experiment import Experiment

        fit.fit(experiment := Experiment.open(run))
        chosen = sweep.sweep(experiment) if experiment.plan.validation else None
        if hosts.leads():
            conclude.conclude(experiment, chosen)
    if hosts.leads():
        shutil.rmtree(run / "cache", ignore_errors=True)


def _finished(run: Run, config: Mapping[str, Any]) -> bool:
    if not all((run / name).exists() for name in ("results.json", "report.html", "model")):
        return False
    return read_json(run / "results.json", *RESULT_KEYS)["epochs"] == config["train"]["epochs"]


def sweep_run(
    workdir: Path, first: int | None, last: int | None, metric: str, force: bool
) -> "Sweep":
    """Sweeps any run, and exports the best checkpoint if it has no model yet or with `force`."""
    from sct.workflows import conclude, sweep
    from sct.workflows.experiment import Experiment

    if metric and metric not in CHOICES["select.metric"]:
        raise InputError(f"--metric must be one of {', '.join(CHOICES['select.metric'])}")
    run = Run(workdir.absolute())
    if run.config()["family"] != "gan":  # before the lock, which would create a mistyped folder
        raise InputError(f"{workdir}: is no GAN run; the others choose their epoch themselves")
    with contextlib.ExitStack() as held:
        hosts.by_leader(lambda: held.enter_context(run.locked()))
        hosts.by_leader(lambda: relocate_inputs(run))
        experiment = Experiment.open(run)
        result = sweep.sweep(experiment, first, last, metric)
        if hosts.by_leader(lambda: force or not (run / "model").exists()):
            hosts.by_leader(lambda: conclude.conclude(experiment, result))
        else:
            log.info("The run's model is unchanged; --force replaces it with this sweep's best")
        return result
