"""Learn new classes from captions on drawn scenes, in a few minutes on a laptop."""

import argparse
import logging
from pathlib import Path
from typing import Any

from mmcdet.cli.process import add_launch_arguments, add_overrides, run_on_all_ranks
from mmcdet.cli.train import config_of

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="DIR", help="default: output/demo")
    parser.add_argument("--config-file", default="quick/demo.yaml", metavar="F")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in the folder")
    parser.add_argument(
        "--write-scenes", type=Path, metavar="DIR", help="only write the scenes, as COCO files"
    )
    add_launch_arguments(parser)
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    run_on_all_ranks(_demo, args)


def _demo(args: argparse.Namespace) -> None:
    from mmcdet.config import describe_changes, load_config
    from mmcdet.data.builtin.scenes import NOVEL, write_scenes
    from mmcdet.utils.errors import UserError
    from mmcdet.workflows.experiment import run_experiment
    from mmcdet.workflows.run_folder import has_checkpoints, run_folder

    if args.write_scenes:
        write_scenes(args.write_scenes)
        logger.info("Wrote the scenes to %s", args.write_scenes)
        return
    cfg = config_of(args)
    # The same demo again goes on where it stopped. Any other run in the folder is left alone.
    folder = run_folder(cfg.OUTPUT_DIR)
    resume = has_checkpoints(folder) and not args.overwrite
    if resume and describe_changes(load_config(folder.path / "config.yaml"), cfg):
        raise UserError(f"{folder.path} holds another run. Add --overwrite, or use --output.")
    results = run_experiment(cfg, resume, args.overwrite)
    logger.info("\nAP50 on unseen scenes. These classes never had a box: %s.", ", ".join(NOVEL))
    for stage, result in results.items():
        first: dict[str, Any] = next(iter(result.values()), {})
        for kind, label in (("bbox", ""), ("segm", "   (masks)")):
            if scores := first.get(kind):
                novel, base = scores["AP50-novel"], scores["AP50-base"]
                logger.info("  after %-8s novel %5.1f   base %5.1f%s", stage, novel, base, label)
