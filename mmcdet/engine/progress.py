"""Where a stage's numbers go: the log, metrics.json and TensorBoard."""

import datetime
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter

from mmcdet.files import replacing

logger = logging.getLogger(__name__)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of metrics.json, less a last one that a killed run left unfinished."""
    path = folder / "metrics.json"
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Progress:
    """Iterations count through the whole run: this stage's step 0 is `offset`."""

    def __init__(
        self, folder: Path, title: str, offset: int, step: int, num_steps: int, period: int
    ) -> None:
        self.title = title
        self.offset = offset
        self.num_steps = num_steps
        self.period = period
        # Steps after the last checkpoint are taken again, and must not be listed twice.
        rows = [row for row in read_metrics(folder) if row["iteration"] < offset + step]
        with replacing(folder / "metrics.json") as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.storage = EventStorage(offset + step)
        self.writers = [
            JSONWriter(str(folder / "metrics.json"), period),
            TensorboardXWriter(str(folder), period, purge_step=offset + step),
        ]

    def record(self, steps_done: int, scalars: Mapping[str, float]) -> None:
        self.storage.iter = self.offset + steps_done - 1
        self.storage.put_scalars(**scalars)
        if steps_done % self.period and steps_done < self.num_steps:
            return
        with self.storage:
            for writer in self.writers:
                writer.write()
        recent = {
            name: values.median(self.period) for name, values in self.storage.histories().items()
        }
        step_time = self.storage.history("time").avg(5 * self.period)
        left = datetime.timedelta(seconds=round(step_time * (self.num_steps - steps_done)))
        shown = [name for name in recent if name.startswith("loss_") or name.endswith("accuracy")]
        logger.info(
            "%s  step %d/%d  %s left  %.2f s/step  %s",
            *(self.title, steps_done, self.num_steps, left, step_time),
            "  ".join(f"{name.removeprefix('loss_')} {recent[name]:.3f}" for name in shown),
        )

    def close(self) -> None:
        for writer in self.writers:
            writer.close()
