"""The commands' arguments."""

import gc
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from sct.cli import commands
from sct.cli.shell import Parser, leave, run


def main(argv: Sequence[str] | None = None) -> int:
    return run(_parser(), _dispatch_command, argv)


def _dispatch_command(args: Namespace) -> int | None:
    commands.validate_options(args)
    return args.command(args)


def launch(*command: str) -> NoReturn:
    """Runs as a program, with `command` in front of its arguments."""
    # Imports and tracing make many objects and little garbage, which is slow to search for.
    gc.set_threshold(200_000)
    leave(main([*command, *sys.argv[1:]]))


def _parser() -> Parser:
    parser = Parser(prog="sct", description="Synthetic CT for radiotherapy research.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., Any], *paths: tuple[str, str], json: bool = False) -> Any:
        summary = function.__doc__
        sub = subparsers.add_parser(
            function.__name__, help=summary, description=summary, allow_abbrev=False
        )
        sub.set_defaults(command=function)
        for name, description in paths:
            sub.add_argument(name, metavar=name.upper(), type=Path, help=description)
        if json:
            sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    sub = command(commands.train)
    sub.epilog = "Change any key with --config.KEY=VALUE, as in --config.data.root=DIR."
    sub.add_argument("--config", required=True, help="a name such as fqga_double, or a file")
    sub.add_argument("--workdir", type=Path, help="the run's folder (default: runs/CONFIG)")
    sub.set_defaults(overrides={})
    _hosts_option(sub)

    sub = command(commands.sweep)
    sub.add_argument("--workdir", type=Path, required=True, help="the run's folder")
    sub.add_argument("--first", type=int, help="first checkpoint (default: the plateau)")
    sub.add_argument("--last", type=int, help="last checkpoint (default: the newest)")
    sub.add_argument("--metric", default="", help="what to choose by (default: the run's)")
    sub.add_argument("--force", action="store_true", help="replace the run's model with the best")
    _hosts_option(sub)

    sub = command(
        commands.translate,
        ("model", "a run's folder, or the model/ folder in it"),
        ("input", "a CBCT or MR as an image file or a DICOM folder, or a data set"),
        ("output", "an image file, or a folder for DICOM or for a data set's results"),
        json=True,
    )
    _image_options(sub, "the body (default: computed)", ct=True)
    for flag, metavar, meaning in (
        ("--qc", "QC_MODEL", "predict the error with this estimator, and give a verdict"),
        ("--planning-ct", "CT", "fill beyond the field of view from this, and compare with it"),
        ("--report", "FILE.html", "write a page for review"),
        ("--hu-table", "CSV", "HU and the ratio to water, for thickness (default: generic)"),
    ):
        sub.add_argument(flag, type=Path, metavar=metavar, help=meaning)
    _add_registration_option(sub)
    sub.add_argument(
        "--patient-position",
        type=str.upper,
        choices=[first + up for first in ("HF", "FF") for up in ("S", "P", "DR", "DL")],
        help="for gantry angles and DICOM output (default: the scan's own, or else HFS)",
    )
    sub.add_argument("--target", help="for thickness: a mask, an RTSTRUCT, or =X,Y,Z in DICOM's mm")
    sub.add_argument("--target-structure", help="the target's name in that RTSTRUCT")
    sub.add_argument(
        "--ensemble",
        type=Path,
        action="append",
        default=[],
        metavar="MODEL",
        help="average with this model too; may be repeated",
    )
    sub.add_argument("--precision", default="float32", help="or bfloat16, for a GPU or TPU")
    _hosts_option(sub)
    _limit_options(sub)
    sub.add_argument(
        "--tag",
        type=_tag,
        action="append",
        default=[],
        metavar="KEYWORD=VALUE",
        help="set a DICOM attribute, such as Manufacturer, ManufacturerModelName or KVP",
    )

    sub = command(
        commands.qc,
        ("qc_model", "a quality-control run's folder, or the model/ folder in it"),
        ("sct", "a synthetic CT from any source, as an image file or a DICOM folder"),
        ("out_dir", "a folder for the results"),
        json=True,
    )
    _image_options(sub, "the body (default: computed)")
    _limit_options(sub)

    sub = command(
        commands.evaluate,
        ("sct", "the image to score, or a folder of patients with an sct"),
        ("ct", "the real CT, or a folder of patients with a ct"),
        json=True,
    )
    _image_options(sub, "the voxels that count (default: all)", ct=True)
    sub.add_argument("--csv", type=Path, help="write a row for each patient")

    sub = command(commands.prepare, ("cbct", "a CBCT, or a folder of patients"), json=True)
    sub.add_argument("ct", metavar="CT", type=Path, nargs="?", help="the CT, for one patient")
    sub.add_argument("out_dir", metavar="OUT_DIR", type=Path)
    _image_options(sub, "the body in the CBCT (default: computed)", ct=True)
    _add_registration_option(sub)
    sub.add_argument("--deformable", action="store_true", help="also deform the CT")

    sub = command(commands.check, ("root", "a data set"), json=True)
    sub.add_argument("--reference", help="a patient known to be right (default: the median)")

    sub = command(commands.simulate, ("output", "a new folder"))
    sub.add_argument("--ct", type=Path, help="a folder of patients with a ct (default: phantoms)")
    sub.add_argument("--patients", type=int, help="how many phantoms (default: 60)")
    sub.add_argument("--size", type=int, help="pixels across a slice (default: 64)")
    sub.add_argument("--slices", type=int, help="per patient (default: 16)")
    sub.add_argument("--seed", type=int, default=0)
    sub.add_argument("--force", action="store_true", help="replace earlier simulated pairs")
    return parser


def _image_options(sub: Parser, mask: str, ct: bool = False) -> None:
    sub.add_argument("--mask", type=Path, help=f"an image or an RTSTRUCT of {mask}")
    sub.add_argument("--structure", help="the RTSTRUCT's structure (default: the body)")
    sub.add_argument("--series", help="a number, UID or stack name, where DICOM has several")
    if ct:
        sub.add_argument("--ct-series", help="the same for the CT")
    sub.add_argument("--force", action="store_true", help="overwrite existing results")


def _add_registration_option(sub: Parser) -> None:
    sub.add_argument(
        "--registration",
        metavar="auto|none|bone|FILE",
        help="the CT's alignment: a DICOM REG object, none if the coordinates already agree, or "
        "bone to register (default: auto, which is a REG object, else a shared frame, else bone)",
    )


def _hosts_option(sub: Parser) -> None:
    meaning = "work with other processes: auto on Slurm or a TPU pod, or ADDRESS:PORT,COUNT,INDEX"
    sub.add_argument("--hosts", help=meaning)


def _limit_options(sub: Parser) -> None:
    for flag, meaning in (
        ("--review-hu", "a slice MAE that raises a flag (default: training's 95th percentile)"),
        ("--fail-hu", "a slice MAE that fails the scan (default: twice --review-hu)"),
        ("--fail-share", "the fraction of flagged slices that fails it (default: 0.25)"),
        ("--tolerance", "a factor on the threshold of each anomaly score (default: 1)"),
    ):
        sub.add_argument(flag, type=float, help=meaning)


def _tag(text: str) -> tuple[str, str]:
    keyword, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write {text}=VALUE")
    return keyword, value
