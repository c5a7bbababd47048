"""An evaluation's own folder, which is written whole or not at all."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from mmcdet.data.builtin.catalog import FILE_FIELDS, DataSpec
from mmcdet.evaluation.evaluate import Evaluation
from mmcdet.evaluation.file_names import REPORT, RESULTS, recognise_scores, scoring_files
from mmcdet.evaluation.report.page import write_report
from mmcdet.utils import distributed
from mmcdet.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)


class EvaluationFolder:
    """Making one checks the folder, and writes nothing. `scored` is weights or predictions."""

    def __init__(
        self, path: Path, scored: Path, specs: Sequence[DataSpec], runs_model: bool = True
    ) -> None:
        self.path = path
        self.output = OutputFolder(path, "eval", _recognise_evaluation)
        self._inputs = [scored, *(getattr(spec, key) for spec in specs for key in FILE_FIELDS)]
        names = scoring_files(specs) if runs_model else [RESULTS]
        self.output.check([*names, REPORT], self._inputs)

    def fill(self, title: str, evaluate: Callable[[Path], Evaluation]) -> Evaluation:
        """`evaluate` writes into the folder that it is given. Its report is added."""
        distributed.wait_for_all()  # until each has checked the folder
        if not distributed.is_main():
            return evaluate(self.path)
        with self.output.replacing_files(self._inputs) as scratch:
            evaluation = evaluate(scratch)
            results, name = {title: evaluation.results}, self.path.resolve().name
            write_report(scratch / REPORT, name, results, evaluation.galleries)
        logger.info("Report: %s", self.path / REPORT)
        return evaluation


def _recognise_evaluation(folder: Path) -> list[str]:
    is_of_run = (folder / "config.yaml").exists() or (folder / "last.pth").exists()
    return [] if is_of_run else recognise_scores(folder)
