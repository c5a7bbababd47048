"""A whole run: every stage, its scores, the final model and the report."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.config import stage_config
from mmcdet.data.catalog import resolve_spec
from mmcdet.data.sources import check_inputs
from mmcdet.engine import distributed
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.run_folder import claim_run_folder, clear_run_folder, record_config
from mmcdet.engine.stages import has_steps_left, plan_stages, run_stages, write_final_model
from mmcdet.engine.trained import TrainedModel, testing_overrides
from mmcdet.evaluation.evaluate import Evaluation, evaluate_model
from mmcdet.evaluation.report import write_report
from mmcdet.files import read_json, write_json
from mmcdet.modeling.feature_cache import cache_features_on_disk


def run_experiment(cfg: CfgNode, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Gives each stage's results.json, by stage."""
    resuming = resume and any(Path(cfg.OUTPUT_DIR).glob("*/last.pth"))
    check_inputs([stage_config(cfg, name) for name in cfg.STAGES], resuming)
    with claim_run_folder(cfg, resume, overwrite) as cfg:
        stages = plan_stages(cfg)
        clear_run_folder(Path(cfg.OUTPUT_DIR), overwrite)
        if has_steps_left(stages):  # a finished run keeps the config that trained it
            record_config(cfg)
        results = {}
        for stage in run_stages(stages):
            scored = stage.folder / "results.json"
            if stage is not stages[-1] and distributed.gather(scored.exists())[0]:
                results[stage.name] = read_json(scored)
                continue
            evaluation = evaluate_with_config(stage.cfg, stage.checkpoint, stage.folder)
            results[stage.name] = evaluation.results
        if distributed.is_main():
            folder = Path(cfg.OUTPUT_DIR)
            fitted = (
                r["threshold"]["score"] for r in evaluation.results.values() if r.get("threshold")
            )
            write_final_model(stages[-1], next(fitted, None))
            write_json(folder / "results.json", evaluation.results, indent=1)
            ends = {stage.name: stage.offset + stage.num_steps for stage in stages}
            config = (folder / "config.yaml").read_text(encoding="utf-8")
            write_report(folder, results, evaluation.galleries, read_metrics(folder), ends, config)
    return results


def evaluate_with_config(cfg: CfgNode, weights: Path, folder: Path) -> Evaluation:
    """On the config's test sets, with its settings in place of the checkpoint's."""
    model = TrainedModel(weights, testing_overrides(cfg))
    cache_features_on_disk(model.detector)
    specs = list(map(resolve_spec, cfg.DATASETS.TEST + cfg.DATASETS.TEST_CAPTIONS))
    return evaluate_model(model, specs, folder)
