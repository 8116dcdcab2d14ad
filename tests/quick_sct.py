"""`sct` as its own process, with the convolutions that compile fastest and no drawing."""

import sys

from matplotlib.figure import Figure

import sct.ops  # noqa: F401
from sct.cli import launch

if __name__ == "__main__":
    sys.modules["sct.ops.conv"]._on_cpu = lambda: False
    Figure.savefig = lambda *args, **options: None
    launch()
