"""The `sct` command. Each command imports its libraries when it runs, so that help is instant."""

from sct.cli.parser import launch, main

__all__ = ["launch", "main"]
