"""Working through many patients, and carrying on past a bad one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sct import hosts
from sct.errors import InputError

Job = TypeVar("Job")
Result = TypeVar("Result")


def for_each(
    jobs: Mapping[str, Job], work: Callable[[Job], Result]
) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and the message of each patient that failed. Processes share the patients."""

    def attempt(job: Job) -> tuple[Any, str | None]:
        try:
            return work(job), None
        except InputError as error:
            return None, str(error)

    outcomes = dict(zip(jobs, hosts.share_out(list(jobs.values()), attempt), strict=True))
    failures = {patient: why for patient, (_, why) in outcomes.items() if why is not None}
    return {name: each for name, (each, _) in outcomes.items() if name not in failures}, failures


def validate_batch_registration(root: Path, registration: str | None) -> None:
    """Reject a REG file for a dataset, since it relates one patient's series."""
    if registration not in (None, "auto", "none", "bone"):
        raise InputError(f"{root}: is a data set, so --registration must be auto, none or bone")


def raise_failures(failures: Mapping[str, str], done: int) -> None:
    if failures:
        heading = f"{len(failures)} of {len(failures) + done} patients failed:"
        raise InputError("\n  ".join([heading, *(f"{p}: {why}" for p, why in failures.items())]))
