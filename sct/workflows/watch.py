"""What every kind of training shares: its plan, its provenance, and the progress that shows."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sct import hosts
from sct.data.plan import Plan
from sct.data.simulated import SIMULATED_CBCTS
from sct.io.files import read_json, wrap_schema_errors
from sct.reports.tensorboard import Board
from sct.reports.terminal import progress_bar
from sct.runs import Record, Run

log = logging.getLogger(__name__)


def open_plan(run: Run) -> Plan:
    with wrap_schema_errors(run / "plan.json"):
        plan = Plan.from_json(read_json(run / "plan.json"), run.folder)
        plan.verify_files()
    return plan


def trained_on(config: Mapping[str, Any], plan: Plan, count: int) -> str:
    data = config["data"]
    if plan.phantoms:
        text = f"{count} simulated phantoms, not real patients"
    else:
        roots = filter(None, (data["root"], data.get("second_root")))
        text = f"{count} patients of {' and '.join(Path(root).name for root in roots)}"
        text += SIMULATED_CBCTS * plan.simulated
    return f"{text} ({data['description']})" if data["description"] else text


def watch(
    run: Run,
    steps: Sequence[int],
    done: int,
    train: Callable[[Callable[[int], None], Callable[[Record], None]], None],
    losses: Sequence[str],
) -> None:
    """Runs `train`, which advances the bar and reports a record for each entry of `steps`."""
    if not hosts.leads():
        return train(lambda count: None, lambda record: None)
    if done:
        log.info("Resuming after checkpoint %d of %d", done, len(steps))
    start = time.perf_counter()

    def announce(record: Record) -> None:
        number = record["checkpoint"]
        board.add(number, run.read_step_losses(number))
        left = (time.perf_counter() - start) * sum(steps[number:]) / sum(steps[done:number])
        log.info(
            "%d/%d %s: %s, %s left",
            *(number, len(steps), record.get("patient") or f"epoch {record['epoch']}"),
            ", ".join(f"{name.removesuffix('_loss')} loss {record[name]:.2f}" for name in losses),
            datetime.timedelta(seconds=round(left)),
        )

    with (
        contextlib.closing(Board(run / "tensorboard")) as board,
        progress_bar("Training", sum(steps), sum(steps[:done])) as advance,
    ):
        for number in range(1, done + 1):
            board.add(number, run.read_step_losses(number))
        train(advance, announce)
