"""Errors whose message is meant for the user."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input or usage. The message names the file and the cause."""


class DivergedError(RuntimeError):
    """Training produced a NaN or an infinity."""

    def __init__(self, what: str, checkpoint: int) -> None:
        kept = f"checkpoint {checkpoint - 1} is kept" if checkpoint > 1 else "none was saved yet"
        super().__init__(
            f"{what} became NaN or infinite before checkpoint {checkpoint}; {kept}. "
            "Try a lower train.learning_rate in a new folder"
        )


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Puts `subject`, usually a file, in front of the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
