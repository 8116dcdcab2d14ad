"""What a command may write: never an input, another command's output or a file it did not make."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sct.errors import InputError
from sct.io.files import UNWRITABLE, get_staging_prefix, is_system_file
from sct.io.headers import find_data_file


def validate_output_path(path: Path, force: bool, inputs: Collection[Path | None] = ()) -> None:
    """Raise `InputError` if `path` may not be written.

    Args:
        path: A file or a directory.
        force: Whether an earlier result may be replaced.
        inputs: The files and DICOM directories that the command reads.
    """
    resolved = path.resolve()
    sources = [source for source in inputs if source and source.exists()]
    for source in sources + [file for file in map(find_data_file, sources) if file]:
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"{path}: is also an input")
        if source.resolve() in resolved.parents:
            raise InputError(f"{path}: lies inside the input {source}; choose a path outside it")
        if resolved in source.resolve().parents:
            raise InputError(f"{path}: holds the input {source}; choose another directory")
    if resolved in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{path}: is or holds the working directory; name a new directory")
    is_occupied = path.is_file() or not all(map(is_system_file, path.glob("*")))
    if is_occupied and not force:
        raise InputError(f"{path}: already exists; use --force to overwrite it")
    if path.suffix.lower() == ".mhd":
        _validate_data_file(path, force, inputs)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"{path}{UNWRITABLE}{directory} is read-only, or no directory")


@contextlib.contextmanager
def reserve_outputs(
    paths: Iterable[Path], force: bool, inputs: Collection[Path | None] = ()
) -> Iterator[None]:
    """Validate `paths`, and lock them against other commands until the context exits."""
    paths = list(paths)
    with contextlib.ExitStack() as stack:
        for path in paths:
            validate_output_path(path, force=True, inputs=inputs)
        for path in paths:
            stack.enter_context(_lock_output(path.absolute()))
            validate_output_path(path, force, inputs)
            # With the lock held, any staging directory is that of a killed process.
            for staging in path.absolute().parent.glob(f"{get_staging_prefix(path)}*/"):
                shutil.rmtree(staging, ignore_errors=True)
        yield


def _validate_data_file(header: Path, force: bool, inputs: Collection[Path | None]) -> None:
    data_file = header.with_suffix(".raw")
    validate_output_path(data_file, force, inputs)
    if data_file.exists() and find_data_file(header) != data_file:
        raise InputError(f"{data_file}: is not the data file of {header.name}, so it is kept")


@contextlib.contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    import filelock

    missing_parents = [parent for parent in path.parents if not parent.exists()]
    lock_file = path.with_name(f"{get_staging_prefix(path)}lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file).acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{path}: another command is writing it") from None
    except OSError as error:
        raise InputError(f"{path}{UNWRITABLE}{error.strerror}") from error
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock_file.unlink()
                for parent in missing_parents:
                    parent.rmdir()  # fails unless the command wrote nothing there
