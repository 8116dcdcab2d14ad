"""Loss curves for TensorBoard."""

import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar


class Board:
    """Starts empty, so that a resumed run can replay its curves with no step written twice."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        # SummaryWriter's thread would die on a full disk, and leave its caller waiting for ever.
        self._writer, self._step = EventsWriter(str(folder / "events")), 0

    def add(self, checkpoint: int, curves: Mapping[str, Sequence[float]]) -> None:
        for name, values in curves.items():
            for step, value in enumerate(values, self._step + 1):
                self._write(f"loss/{name}", value, step)
        self._step += max(map(len, curves.values()))
        self._write("checkpoint", checkpoint, self._step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, tag: str, value: float, step: int) -> None:
        self._writer.write_event(
            Event(wall_time=time.time(), step=step, summary=scalar(tag, value))
        )
