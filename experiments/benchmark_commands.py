"""Times every command and Python entry point on phantoms: small, clinical and ten times as long.

python experiments/benchmark_commands.py [--sizes small clinical long] [--only translate ...]

A command is cold with an empty compile cache, and warm when run again. A function is cold when it
is first called. The networks have their default size, and are barely trained.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import BYTES_PER_RSS, isolated, side_by_side

import sct
from sct.metrics import flatten
from sct.reports.tables import markdown

# The shape of a scan, and the number of small patients in a data set.
SIZES = {
    "small": ((64, 64, 16), 3),
    "clinical": ((436, 416, 100), 6),
    "long": ((436, 416, 1000), 60),
}
OTHER_PATIENT = (384, 352, 4)
SCT = [sys.executable, "-m", "sct"]
BRIEF = "--config.train.epochs=1 --config.data.split=(900,50,0)"
COMMANDS = {
    "translate": "translate {model} {scan}/cbct.nii.gz {out}/sct.nii.gz",
    "translate --qc --report": "translate {model} {scan}/cbct.nii.gz {out}/dicom --qc {qc} "
    "--report {out}/report.html",
    "qc": "qc {qc} {scan}/ct.nii.gz {out}",
    "evaluate": "evaluate {scan}/cbct.nii.gz {scan}/ct.nii.gz --mask {scan}/mask.nii.gz --json",
    "prepare": "prepare {scan}/cbct.nii.gz {scan}/ct.nii.gz {out}",
    "simulate, patients": "simulate {out} --patients={count}",
    "check, patients": "check {patients}",
    "translate, patients": "translate {model} {patients} {out}",
    "train, patients": "train --config=unet --workdir={out} --config.data.root={patients} "
    f"--config.train.steps=16 {BRIEF}",
    "sweep, patients": "sweep --workdir={out} --first=1",
}
FUNCTIONS = ("load", "save", "translate", "assess", "evaluate")


def timed(command: list[str], cache: Path) -> tuple[float, float, bytes]:
    """Seconds, peak gigabytes and standard output."""
    env, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}, time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log)
        out, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):
            log.seek(0)
            raise SystemExit(f"{' '.join(command)}\n{log.read()}")
    return time.perf_counter() - start, usage.ru_maxrss * BYTES_PER_RSS / 1e9, out


def write_scan(folder: Path, shape: tuple[int, int, int], pixel_mm: float) -> None:
    """A few simulated slices, enlarged, and repeated back and forth."""
    from scipy import ndimage

    from sct.data.phantoms import phantom

    rng, names = np.random.default_rng(0), ("cbct", "ct", "mask")
    for name, volume in zip(names, phantom((96, 96, 16), rng), strict=True):
        zoom = shape[0] / 96, shape[1] / 96, 1
        data = ndimage.zoom(volume.data.astype("f4"), zoom, order=int(name != "mask"))
        data = np.pad(data.astype("i2"), [(0, 0), (0, 0), (0, shape[2])], "reflect")[
            ..., : shape[2]
        ]
        affine = np.diag([-pixel_mm, -pixel_mm, 2.5, 1])
        sct.save(sct.Volume(data, affine), folder / f"{name}.nii.gz")


def function(name: str, paths: dict[str, Any]) -> Any:
    cbct, ct, mask = (sct.load(paths["scan"] / f"{n}.nii.gz") for n in ("cbct", "ct", "mask"))
    work = {
        "load": lambda: sct.load(paths["scan"] / "cbct.nii.gz"),
        "save": lambda: sct.save(ct, paths["out"] / "sct.nii.gz"),
        "translate": lambda: sct.translate(sct.load_model(paths["model"]), cbct),
        "assess": lambda: sct.assess(sct.load_estimator(paths["qc"]), ct),
        "evaluate": lambda: sct.evaluate(cbct, ct, mask),
    }[name]
    return lambda: (1, work() and None)


def command(line: str, paths: dict[str, Any]) -> list[str]:
    return [*SCT, *(word.format(**paths) for word in line.split())]


def make_models(folder: Path) -> dict[str, Any]:
    """Both learn at 1 mm, so that they see the scans at their full size."""
    paths = {"model": folder / "model", "qc": folder / "qc", "gan": folder / "gan"}
    fine = (
        "--config.data.spacing_mm=1 --config.data.phantom_shape=(32,32,2) --config.train.epochs=1"
    )
    for name, flags in {"model": "unet --config.train.steps=1", "qc": "qc_map"}.items():
        line = f"train --workdir={{{name}}} --config={flags} {fine} --config.data.split=(3,1,0)"
        timed(command(line, paths), folder / "cache")
    return paths


def time_command(name: str, paths: dict[str, Any], cache: Path) -> list[float]:
    results = []
    if name.startswith("sweep"):
        shutil.rmtree(paths["gan"], ignore_errors=True)
        line = "train --config=fqga_single --workdir={gan} --config.data.root={patients} "
        flags = "--config.model.width=0.0625 --config.data.split=(2,{held},0)"
        timed(command(line + flags, paths), cache.with_name("cache"))
    for _ in range(2):
        shutil.rmtree(paths["out"], ignore_errors=True)
        if name.startswith("sweep"):
            shutil.copytree(paths["gan"], paths["out"], ignore=shutil.ignore_patterns("validation"))
        results.append(timed(command(COMMANDS[name], paths), cache))
    return [results[0][0], results[1][0], results[1][1]]


def targets(paths: dict[str, Any], folder: Path) -> list[str]:
    """With the clinical scan."""
    cache, script = folder / "cache", Path(__file__).with_name("plain_metrics.py")
    files = [str(paths["scan"] / f"{name}.nii.gz") for name in ("cbct", "ct", "mask")]
    sides = command(COMMANDS["evaluate"], paths), [sys.executable, str(script), *files]
    ours, theirs = map(min, zip(*([timed(s, cache) for s in sides] for _ in range(2)), strict=True))
    for key, value in json.loads(theirs[2]).items():
        np.testing.assert_allclose(flatten(json.loads(ours[2]))[key], value, rtol=1e-4, err_msg=key)
    isolated(write_scan, folder / "other", OTHER_PATIENT, 1.0)
    timed(command(COMMANDS["translate"] + " --force", paths), cache)
    other = command(COMMANDS["translate"] + " --force", paths | {"scan": folder / "other"})
    new, known = (timed(other, cache)[0] for _ in range(2))
    setup = functools.partial(function, "translate")
    work = side_by_side([setup], paths | {"scan": folder / "other"}, 2)[0].warm
    return [
        f"sct --help: {min(timed([*SCT, '--help'], cache)[0] for _ in range(3)):.2f} s.",
        f"sct evaluate: {ours[0]:.2f} s, against {theirs[0]:.2f} s: {theirs[0] / ours[0]:.1f}×.",
        f"sct translate of a new size: {new - work:.1f} s beyond the work itself, of {work:.1f} s; "
        f"once the size is known, {known - work:.1f} s.",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    names = [*COMMANDS, *(f"sct.{name}" for name in FUNCTIONS)]
    parser.add_argument("--only", nargs="*", choices=names, default=names, metavar="NAME")
    args, notes = parser.parse_args(), []
    cells: dict[str, list[str]] = {name: [] for name in args.only}
    with tempfile.TemporaryDirectory() as scratch:
        paths = make_models(folder := Path(scratch)) | {"out": folder / "out"}
        for size in args.sizes:
            shape, count = SIZES[size]
            paths |= {"scan": folder / size, "patients": folder / f"{size} set", "count": count}
            paths["held"] = count - 2
            isolated(write_scan, paths["scan"], shape, 1.0)
            timed(command("simulate {patients} --patients={count}", paths), folder / "cache")
            for name, row in cells.items():
                if name in COMMANDS:
                    cold, warm, peak = time_command(name, paths, folder / f"cache {size} {name}")
                else:
                    setup = functools.partial(function, name.removeprefix("sct."))
                    warm, cold, peak, _ = side_by_side([setup], paths, 1)[0]
                row.append(f"{cold:.1f} / {warm:.1f} s, {peak:.1f} GB")
                print(size, name, row[-1], sep=" | ", file=sys.stderr)
            notes += targets(paths, folder) if size == "clinical" else []
    table = [["Cold / warm, peak", *args.sizes], *([name, *row] for name, row in cells.items())]
    print(markdown(table), *notes, sep="\n")


if __name__ == "__main__":
    main()
