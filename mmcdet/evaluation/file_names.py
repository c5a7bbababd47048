"""The names of the files that scoring writes."""

import re
from collections.abc import Sequence
from pathlib import Path

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json

RESULTS, REPORT = "results.json", "report.html"


def prediction_files(test_sets: Sequence[str]) -> dict[str, str]:
    """By the names of the test sets with boxes."""
    if len(test_sets) == 1:
        return {test_sets[0]: "predictions.json"}
    files = {name: "predictions_" + re.sub(r"\W", "_", name) + ".json" for name in test_sets}
    if len(set(files.values())) < len(test_sets):
        raise UserError("Two test sets have one name. Give each its own `name`.")
    return files


def scoring_files(specs: Sequence[DataSpec]) -> list[str]:
    """What scoring a model writes."""
    return [RESULTS, *prediction_files([s.name for s in specs if not s.captions]).values()]


def recognise_scores(folder: Path) -> list[str]:
    """By a results.json in our layout, which also says whether predictions were written."""
    try:
        results = read_json(folder / RESULTS)
        protocols = {name: dict(result["protocol"]) for name, result in results.items()}
    except (UserError, AttributeError, KeyError, TypeError, ValueError):
        return []
    predicted = [name for name, protocol in protocols.items() if "detections_per_pass" in protocol]
    return [RESULTS, REPORT, *prediction_files(predicted).values()]
