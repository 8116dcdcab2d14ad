"""Writes that leave either the whole result or nothing, and JSON."""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sct.errors import InputError

STAGING_PREFIX = ".partial-"
UNWRITABLE = ": cannot be written: "
SYSTEM_FILE_NAMES = (".ds_store", "thumbs.db", "desktop.ini")


@contextlib.contextmanager
def atomic(path: Path, replace_folder: bool = True) -> Iterator[Path]:
    """Yields a path to write a file or folder to, which takes the place of `path` on success.

    Files written beside it, such as a header's data file, move along with it.
    """
    path = path.absolute()
    with _naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _create_staging_directory(path) as folder:
            staged = Path(folder, "new", path.name)
            staged.parent.mkdir()
            yield staged
            for file in filter(Path.is_file, staged.parent.rglob("*")):
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            if replace_folder and staged.is_dir() and path.is_dir():
                path.rename(Path(folder, "old"))
            for item in sorted(staged.parent.iterdir(), key=lambda item: item == staged):
                item.replace(path.parent / item.name)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system's own message names a temporary file, or none."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error).rpartition(UNWRITABLE)[2]
        raise OSError(f"{path}{UNWRITABLE}{cause}") from error


@contextlib.contextmanager
def _create_staging_directory(path: Path) -> Iterator[Path]:
    """Unlike `mkdtemp`, inherit the parent's permissions, which a result keeps on Windows."""
    directory = path.with_name(get_staging_prefix(path) + uuid.uuid4().hex[:8])
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def get_staging_prefix(path: Path) -> str:
    return f"{STAGING_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"


def is_system_file(path: Path) -> bool:
    """Whether a file manager created `path`. Other hidden files, such as .git, are the user's."""
    return path.name.startswith("._") or path.name.lower() in SYSTEM_FILE_NAMES


def list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the files at any depth under it that are not hidden."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file() and not is_system_file(file))
    return sorted(f for f in files if not any(x[0] == "." for x in f.relative_to(path).parts))


def remove(directory: Path) -> None:
    """Delete `directory` atomically, so that a kill leaves no part of it under its name."""
    with _create_staging_directory(directory) as staging:
        for file in list_files(directory.rename(staging / "old")):
            # Google Drive moves deleted files to its trash, where they still use the quota.
            if not file.is_symlink() and file.stat().st_nlink == 1:
                with contextlib.suppress(OSError):
                    os.truncate(file, 0)


def remove_partial(folder: Path) -> None:
    """Removes what a killed process was writing into `folder`."""
    for leftover in list(folder.rglob(f"{STAGING_PREFIX}*")):
        shutil.rmtree(leftover, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as staged:
        staged.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))  # a path need not be valid UTF-8


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, *required_keys: str) -> dict[str, Any]:
    """Return the JSON object in `path`, which must be non-empty and have all `required_keys`."""
    try:
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict) or not record:
            raise ValueError("expected a JSON object with at least one key")
        if missing := [key for key in required_keys if key not in record]:
            raise ValueError(f"it has no key {missing[0]!r}")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: missing or damaged ({error})") from error
    return record


@contextlib.contextmanager
def wrap_schema_errors(path: Path) -> Iterator[None]:
    """Report an error in using the JSON from `path`, such as a missing key, as damage to it."""
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error})") from error


def require_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path}: has format version {found}, and this sct reads up to {newest}; "
            "if a newer sct wrote it, upgrade"
        )
