"""Times each network beside the same one in PyTorch, on the CPU or on a GPU if there is one.

pip install ".[benchmark]"
python experiments/benchmark.py [step:fqga:64x64 inference:unet:256x256 ...]

Each measurement has its own process and an empty compile cache.
"""

import argparse
import functools
import importlib.util
import random
import sys

import numpy as np
import workloads
from timing import isolated, side_by_side
from workloads import Job

from sct import backend
from sct.reports.tables import markdown

ODD = f"{random.randrange(101, 300, 2)}x{random.randrange(101, 300, 2)}"
ROWS = [
    *(f"inference:fqga:{size}" for size in ("64x64", ODD, "256x256", "436x416")),
    *(f"inference:{rest}" for rest in ("cyclegan:256x256", "unet:256x256", "vgg:224x224")),
    *(f"step:fqga:{size}" for size in ("64x64", "256x256", "436x416")),
    *(f"step:{rest}" for rest in ("cyclegan:256x256", "unet:48x48", "vgg:224x224")),
]
NAMES = {"fqga": "FQGA-double", "cyclegan": "CycleGAN", "unet": "U-Net", "vgg": "VGG-16"}
# Of the result's size. The two sides draw different dropout in VGG's step.
TOLERANCE, WITH_DROPOUT = 1e-3, 0.3


def peers(kind: str, job: Job, on_cpu: bool) -> dict[str, list]:
    """Each peer's ways to do the work, of which the fastest counts."""
    if kind == "step":
        return {"PyTorch": [functools.partial(workloads.torch_step, cuda_graph=not on_cpu)]}
    torch, onnx, cores = workloads.torch_inference, workloads.onnx_inference, backend.cores()
    ways = [{"batch": 1, "cuda_graph": True}, {"batch": 16, "cuda_graph": True}]
    if on_cpu:
        ways = [{"lanes": n, "batch": 8 if job.name == "vgg" else 1} for n in (1, cores)]
    found = {"PyTorch": [functools.partial(torch, **way) for way in ways]}
    if on_cpu and job.name == "fqga" and min(job.size) >= 256:
        found["torch.compile"] = [functools.partial(torch, lanes=cores, compiled=True)]
        found["ONNX Runtime"] = [functools.partial(onnx, lanes=cores)]
    return found


def compare(row: str, args: argparse.Namespace, on_cpu: bool) -> list[list[str]]:
    kind, name, text = row.split(":")
    height, width = map(int, text.split("x"))
    steps = 48 if not on_cpu or name == "unet" else min(16, 2**18 // (height * width) + 1)
    job = Job(name, (height, width), steps if kind == "step" else args.slices, args.precision)
    rivals = [(peer, way) for peer, ways in peers(kind, job, on_cpu).items() for way in ways]
    setups = [getattr(workloads, f"sct_{kind}"), *(way for _, way in rivals)]
    ours, *theirs = side_by_side(setups, job, args.repeats)
    lines = []
    for peer in dict(rivals):
        own = (timing for (name, _), timing in zip(rivals, theirs, strict=True) if name == peer)
        best = min(own, key=lambda timing: timing.warm)
        gap = (
            np.abs(np.ravel(ours.result) - np.ravel(best.result)).max() / np.abs(ours.result).max()
        )
        tolerance = WITH_DROPOUT if (kind, name) == ("step", "vgg") else TOLERANCE
        if on_cpu and args.precision == "float32" and not gap < tolerance:
            raise SystemExit(f"{row}: sct and {peer} differ by {gap:.0e}")
        lines.append(
            [
                f"{NAMES[name]} {kind}, {height}×{width}",
                peer,
                f"{1000 * ours.warm:.1f} / {1000 * best.warm:.1f}",
                f"{best.warm / ours.warm:.2f}×",
                f"{ours.cold:.0f} / {best.cold:.0f}",
                f"{ours.peak_gb:.1f} / {best.peak_gb:.1f}",
                f"{gap:.0e}",
            ]
        )
        print(*lines[-1], sep=" | ", file=sys.stderr)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="KIND:NETWORK:HxW")
    parser.add_argument("--slices", type=int, default=32, help="in the volume (default: 32)")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    args = parser.parse_args()
    if not importlib.util.find_spec("torch"):
        parser.error('this needs the extra "benchmark": pip install ".[benchmark]"')
    on_cpu = isolated(backend.on_cpu)
    heading = ["Work", "Peer", "Warm (ms)", "Ratio", "Cold (s)", "Peak (GB)", "Difference"]
    print(markdown([heading, *(line for row in args.rows for line in compare(row, args, on_cpu))]))
    print("Each pair is sct / the peer. Warm times are for one step or slice.")


if __name__ == "__main__":
    main()
