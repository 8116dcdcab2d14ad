"""Checking one synthetic CT, from files to files."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from sct.errors import about
from sct.findings import Finding
from sct.imaging.inspection import inspect_sct
from sct.imaging.scan import Body
from sct.io.files import atomic, write_json
from sct.io.images import load, load_mask, save
from sct.io.outputs import reserve_outputs
from sct.preprocessing.geometry import onto_grid
from sct.qc.assessment import Limits
from sct.reports import tables
from sct.volume import Volume

if TYPE_CHECKING:
    from sct.qc.inference import Assessment

log = logging.getLogger(__name__)
MAE, ERROR = "predicted_mae.nii.gz", "predicted_error.nii.gz"
PICTURE, TABLE, RECORD = "overlay.png", "slices.csv", "qc.json"


def check_file(
    model: Path,
    source: Path,
    folder: Path,
    limits: Limits,
    force: bool = False,
    mask: Path | None = None,
    structure: str | None = None,
    series: str | None = None,
) -> "Assessment":
    paths = [folder / name for name in (RECORD, MAE, ERROR, PICTURE, TABLE)]
    with reserve_outputs(paths, force, inputs=[source, mask]):

        def read_sct() -> tuple[Volume, Body, list[Finding]]:
            sct = load(source, series)
            inside = load_mask(mask, sct, structure) if mask else None
            with about(source):
                return sct, *inspect_sct(sct, inside)

        with ThreadPoolExecutor(1) as pool:
            # Importing JAX takes as long as finding the body, so the two run concurrently.
            reading = pool.submit(read_sct)
            from sct.qc.estimator import load_estimator
            from sct.qc.inference import assess_body

            estimator = load_estimator(model)
            sct, body, findings = reading.result()
        trained_on = estimator.provenance["trained_on"]
        log.info("The estimator was trained on %s", trained_on)
        with about(source):
            result = assess_body(estimator, sct, body, findings, limits)
        _write_results(folder, result, body, trained_on)
    return result


def _write_results(folder: Path, result: "Assessment", body: Body, trained_on: str) -> None:
    from sct.reports.qc_figures import overlay

    for note in result.notes:
        log.warning(note)
    record, volumes = result.to_json(), {MAE: result.mae_volume, ERROR: result.error_volume}
    title = f"{result.verdict.upper()}: predicted MAE {result.mae_hu:.0f} HU"
    error = onto_grid(result.error_volume, body.image).data if result.error_volume else None
    with atomic(folder / RECORD) as staged, ThreadPoolExecutor(1) as pool:
        saving = [pool.submit(save, v, staged.with_name(name)) for name, v in volumes.items() if v]
        limit_hu = record["limits"]["review_hu"]
        picture = overlay(title, body.image, result.slices, result.body_indices, limit_hu, error)
        staged.with_name(PICTURE).write_bytes(picture)
        rows = [{**each, "reasons": "; ".join(each["reasons"])} for each in record["slices"]]
        staged.with_name(TABLE).write_bytes(tables.records_to_csv(rows).encode())
        write_json(staged, {**record, "trained_on": trained_on})
        for each in saving:
            each.result()
        # An earlier estimator's map must not stand beside this one's results.
        (folder / ERROR).unlink(missing_ok=True)
