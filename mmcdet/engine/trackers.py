"""Sending a run's numbers to MLflow or Weights & Biases, beside metrics.json."""

import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.config import flatten
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json, write_json

logger = logging.getLogger(__name__)

RUN_IDS = "trackers.json"  # so that all stages, and a resumed run, go on with one entry
PROJECT = "mmcdet"
LONGEST_PARAMETER = 500


class _MLflow:
    def __init__(self, folder: Path, settings: Mapping[str, Any], run_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client = MlflowClient()
        if run_id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            known = self.client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self.client.create_experiment(name)
            run_id = self.client.create_run(experiment, run_name=folder.resolve().name).info.run_id
            params = [Param(key, str(own)[:LONGEST_PARAMETER]) for key, own in settings.items()]
            self.client.log_batch(run_id, params=params)
        self.run_id = run_id
        self.client.update_run(run_id, "RUNNING")

    def log(self, iteration: int, row: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(name, value, now, iteration) for name, value in row.items()]
        self.client.log_batch(self.run_id, metrics)

    def close(self, has_failed: bool) -> None:
        self.client.set_terminated(self.run_id, "FAILED" if has_failed else "FINISHED")


class _WandB:
    def __init__(self, folder: Path, settings: Mapping[str, Any], run_id: str | None) -> None:
        import wandb

        self.run_id = run_id or uuid.uuid4().hex[:12]
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            dir=folder,
            id=self.run_id,
            name=folder.resolve().name,
            config=dict(settings),
            resume="allow",
        )
        # Its own steps cannot go back, as a resumed run's do.
        self.run.define_metric("*", step_metric="iteration")

    def log(self, iteration: int, row: Mapping[str, float]) -> None:
        self.run.log({**row, "iteration": iteration})

    def close(self, has_failed: bool) -> None:
        self.run.finish(int(has_failed))


KINDS = {"mlflow": _MLflow, "wandb": _WandB}


def check_trackers(cfg: CfgNode) -> None:
    for name in cfg.SOLVER.WRITERS:
        if name not in KINDS:
            raise UserError(f"SOLVER.WRITERS has {name!r}. List some of: {', '.join(KINDS)}.")
        if importlib.util.find_spec(name) is None:
            raise UserError(f"SOLVER.WRITERS has {name}, which is missing: pip install {name}")


class Trackers:
    """One that fails during a stage is reported, and never stops the training."""

    def __init__(self, cfg: CfgNode) -> None:
        path = Path(cfg.OUTPUT_DIR) / RUN_IDS
        ids = read_json(path) if cfg.SOLVER.WRITERS and path.exists() else {}
        self._open: dict[str, Any] = {}
        for name in cfg.SOLVER.WRITERS:
            try:
                self._open[name] = KINDS[name](path.parent, flatten(cfg), ids.get(name))
            except Exception as error:  # their errors share no other base
                raise UserError(f"SOLVER.WRITERS: {name} cannot start: {error}") from error
            write_json(path, ids := ids | {name: self._open[name].run_id})

    def log(self, iteration: int, row: Mapping[str, float]) -> None:
        self._call("log", iteration, row)

    def close(self, has_failed: bool) -> None:
        self._call("close", has_failed)

    def _call(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._open.items()):
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                logger.warning("%s has failed, and gets no more of this stage: %s", name, error)
                del self._open[name]
