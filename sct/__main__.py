"""`python -m sct` is the `sct` command."""

from sct.cli import launch

launch()
