"""Where a stage's numbers go: the log, metrics.json and TensorBoard."""

import datetime
import io
import json
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mmcdet.engine.trackers import Trackers
from mmcdet.utils.files import append_whole, replacing
from mmcdet.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)

SCORED = "eval_time"  # a key of each row that has scores


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of metrics.json, less a last one that a killed run left unfinished."""
    path = folder / "metrics.json"
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Progress:
    """Iterations count through the whole run: this stage's step 0 is `offset`."""

    def __init__(self, cfg: CfgNode, title: str, offset: int, step: int, num_steps: int) -> None:
        folder = Path(cfg.OUTPUT_DIR)
        self.title = title
        self.offset = offset
        self.num_steps = num_steps
        self.period = cfg.SOLVER.LOG_PERIOD
        self._trackers = Trackers(cfg)
        # Steps after the last checkpoint are taken again, and must not be listed twice.
        rows = [row for row in read_metrics(folder) if row["iteration"] < offset + step]
        with replacing(folder / "metrics.json") as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.is_scored = any(SCORED in row for row in rows if row["iteration"] == offset + step - 1)
        self.storage = EventStorage(offset + step)
        # The stock writers leave half a record on a full disk, and TensorBoard's fails in a thread.
        events = f"events.out.tfevents.{time.time_ns()}.mmcdet"
        OutputFolder(folder, "train").record(events)
        self._metrics = (folder / "metrics.json").open("ab", buffering=0)
        self._events = (folder / events).open("ab", buffering=0)
        self._written = -1  # the last iteration in the files
        self._add_event(file_version="brain.Event:2")
        # TensorBoard then drops what it has of this step and later ones.
        self._add_event(step=offset + step, session_log=SessionLog(status=SessionLog.START))

    def record(self, steps_done: int, scalars: Mapping[str, float]) -> None:
        self.storage.iter = self.offset + steps_done - 1
        self.storage.put_scalars(**scalars)

    def report(self, steps_done: int) -> None:
        """Writes what has been recorded, if that is due."""
        if steps_done % self.period and steps_done < self.num_steps:
            return
        self._write()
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

    def _write(self) -> None:
        """Each scalar's median over the period, under the last iteration that had it."""
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for name, (value, iteration) in self.storage.latest_with_smoothing_hint(
            self.period
        ).items():
            if iteration > self._written:
                rows[iteration][name] = value
        for iteration, row in sorted(rows.items()):
            self._write_row(iteration, row)
            self._written = iteration

    def write_scores(self, steps_done: int, scores: Mapping[str, float], seconds: float) -> None:
        self._write()  # first, so that the rows stay in order
        self._write_row(self.offset + steps_done - 1, {**scores, SCORED: seconds})

    def _write_row(self, iteration: int, row: dict[str, float]) -> None:
        line = json.dumps(row | {"iteration": iteration}, sort_keys=True)
        append_whole(self._metrics, f"{line}\n".encode())
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        self._add_event(step=iteration, summary=Summary(value=values))
        self._trackers.log(iteration, row)

    def _add_event(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_whole(self._events, record.getvalue())

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._trackers.close(has_failed=error_type is not None)
        self._metrics.close()
        self._events.close()
