"""Writing a data set of simulated pairs."""

import logging
from pathlib import Path

from sct.data.cases import Case, find_cts, validate_unique_roles
from sct.data.phantoms import write_phantoms
from sct.data.simulated import write_simulated
from sct.errors import InputError
from sct.io.files import is_system_file
from sct.io.images import SIMULATION_MARKER
from sct.io.outputs import reserve_outputs
from sct.workflows.batch import for_each, raise_failures

log = logging.getLogger(__name__)
FILE_NAMES = (SIMULATION_MARKER, "cbct.nii.gz", "ct.nii.gz", "mask.nii.gz")


def simulate_phantoms(
    output: Path, count: int, shape: tuple[int, ...], seed: int, force: bool
) -> None:
    with reserve_outputs([output], force):
        _validate_replaceable(output)
        write_phantoms(output, count, shape, seed)
    log.info("Wrote simulated phantoms to %s: %d", output, count)


def simulate_cts(root: Path, output: Path, seed: int, force: bool) -> None:
    cases = {case.id: case for case in find_cts(root)}

    def simulate_case(case: Case) -> Case:
        validate_unique_roles(case.files)
        return write_simulated(case, output / case.id, seed)

    inputs = [Path(file) for case in cases.values() for file in case.files]
    with reserve_outputs([output], force, inputs):
        _validate_replaceable(output)
        done, failures = for_each(cases, simulate_case)
    log.info("Wrote %d CTs with simulated CBCTs to %s", len(done), output)
    raise_failures(failures, len(done))


def _validate_replaceable(output: Path) -> None:
    for path in (output, *output.rglob("*")):
        is_own = path.name in FILE_NAMES and path.with_name(SIMULATION_MARKER).exists()
        if path.is_file() and not (is_own or is_system_file(path)):
            raise InputError(
                f"{output}: holds more than simulated pairs, such as {path.name}, "
                "so it is not replaced"
            )
