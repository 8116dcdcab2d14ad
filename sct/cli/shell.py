"""What every command and script does alike: flags, logging and exit statuses."""

import argparse
import contextlib
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from sct import hosts
from sct.errors import DivergedError, InputError

FAILED, BAD_INPUT, VERDICT_FAIL, INTERRUPTED = 1, 2, 3, 130
OVERRIDE = "--config."
OUT_OF_MEMORY = (
    "out of memory. Finished work is kept. In training, try a smaller train.batch or model.width, "
    "or a coarser data.spacing_mm"
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


class _ToStderr(logging.Handler):
    """Looks the stream up for each line, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def run(
    parser: Parser,
    command: Callable[[argparse.Namespace], int | None],
    argv: Sequence[str] | None = None,
) -> int:
    """Parses, runs, and turns an expected failure into one message and an exit status."""
    logger = logging.getLogger("sct")
    logger.handlers, logger.propagate = [_ToStderr()], False
    logger.setLevel(logging.INFO)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unless_orbax_gave_up
    try:
        args = _parse(parser, sys.argv[1:] if argv is None else argv)
        if getattr(args, "hosts", None):
            hosts.join(args.hosts)
        if hosts.leads():
            return command(args) or 0
        logger.setLevel(logging.WARNING)  # the first process speaks for all
        with contextlib.redirect_stdout(io.StringIO()):
            return command(args) or 0
    except (InputError, OSError, DivergedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED if isinstance(error, DivergedError) else BAD_INPUT
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(f"error: {OUT_OF_MEMORY}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept.", file=sys.stderr)
        return INTERRUPTED


def leave(status: int) -> NoReturn:
    """Ends the process. After Ctrl-C it does not wait for XLA, which may compute for minutes."""
    if status == INTERRUPTED:
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # or Python would search every object once more
    sys.exit(status)


def _unless_orbax_gave_up(unraisable: Any) -> None:
    """After one write has failed, each of the others prints this traceback as it ends."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    """A command takes `--config.KEY=VALUE` flags if it has a default for `overrides`."""
    overrides = {}
    for flag in (flag for flag in argv if flag.startswith(OVERRIDE)):
        key, equals, overrides[key] = flag.removeprefix(OVERRIDE).partition("=")
        if not equals:
            parser.error(f"write {flag}=VALUE, with an equals sign")
    args = parser.parse_args([flag for flag in argv if not flag.startswith(OVERRIDE)])
    if overrides and "overrides" not in args:
        parser.error("this command takes no --config.KEY flags")
    args.overrides = overrides
    return args
