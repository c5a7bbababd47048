"""What a data set's entry of results.json comes to, in sentences."""

from collections.abc import Mapping
from typing import Any

type Result = Mapping[str, Any]

WEAKEST_SHOWN = 5
GOOD_AP = 80
LOW_SHARE = 50  # percent of a class's boxes
COMMON_CONFUSION = 20  # percent too
FEW_TEST_BOXES, FEW_TRAINING_BOXES, FEW_MENTIONS = 10, 50, 50


def main_metric(result: Result) -> str:
    """Open Images has only AP50."""
    return "AP" if "AP" in result["bbox"] else "AP50"


def ranked_classes(result: Result) -> list[str]:
    """Those with test boxes, weakest first."""
    metric = main_metric(result)
    scores = {name: own[metric] for name, own in result["per_class"].items()}
    return sorted((name for name in scores if scores[name] is not None), key=scores.__getitem__)


def weakest_classes(result: Result, test_boxes: Mapping[str, int]) -> list[str]:
    """A score from a handful of boxes is mostly chance, so such classes only fill up the list."""
    metric = main_metric(result)
    weak = [name for name in ranked_classes(result) if result["per_class"][name][metric] < GOOD_AP]
    weak.sort(key=lambda name: test_boxes.get(name, 0) < FEW_TEST_BOXES)
    return sorted(weak[:WEAKEST_SHOWN], key=lambda name: result["per_class"][name][metric])


def headline(rows: Mapping[str, Result], shown: str) -> str:
    """`rows` has the data set's result at each point of the run, in order."""
    metric, first = main_metric(rows[shown]), next(iter(rows))
    scores = {row: result["bbox"][metric] for row, result in rows.items()}
    now, before = scores[shown], scores[first]
    if now is None:
        return "There is no score, because the test set has no box that counts."
    if len(rows) == 1 or before is None:
        return f"The model scores {now:.1f} {metric}."
    if shown == first:
        best = max(score or 0 for row, score in scores.items() if row != first)
        return (
            f"The best model is {first}, at {now:.1f} {metric}. Later training reached {best:.1f}."
        )
    change = round(now, 1) - round(before, 1)
    if not change:
        return f"{metric} stayed at {now:.1f} from {first} to {shown}."
    verb = "rose" if change > 0 else "fell"
    return f"{metric} {verb} from {before:.1f} ({first}) to {now:.1f} ({shown})."


def advice(result: Result, name: str, test_boxes: int | None) -> str:
    scores, row = result["per_class"][name], result.get("diagnosis", {}).get(name, {})
    recall, naming = row.get("proposal_recall"), row.get("naming_accuracy")
    is_novel = name in result["protocol"].get("novel_classes", [])
    sentences = []
    if recall is not None and recall < LOW_SHARE:
        sentences.append(
            f"It is often overlooked: proposals cover {recall:.0f}% of its boxes. "
            "Try larger pictures, or train on boxes of similar objects."
        )
    other, share = next(iter(row.get("confused_with", {}).items()), ("", 0))
    if naming is not None and (naming < LOW_SHARE or share >= COMMON_CONFUSION):
        confusion = f", and calls {share:.0f}% “{other}”" if share >= COMMON_CONFUSION else ""
        sentences.append(f"Shown its true boxes, the model names {naming:.0f}% rightly{confusion}.")
        sentences.append(
            _more_data(row, is_novel)
            or (
                "Check that the labels keep the two apart, and add pictures that show both."
                if confusion
                else "Try a plainer name, or add more varied pictures of it."
            )
        )
    if scores["AP50"] >= LOW_SHARE and scores.get("AP", 100) < scores["AP50"] * 0.6:
        sentences.append(
            f"It is found (AP50 {scores['AP50']:.1f}), but its boxes fit loosely. "
            "Try larger pictures, and check that its true boxes are tight."
        )
    if not sentences and row:
        sentences.append(
            "It is mostly proposed and named rightly, so false finds or loose boxes cost the rest."
        )
        sentences.append(
            _more_data(row, is_novel) or "Look for missing labels among the false finds."
        )
    if test_boxes is not None and test_boxes < FEW_TEST_BOXES:
        sentences.append(
            f"With only {_count(test_boxes, 'test box', 'test boxes')}, its score is largely "
            "chance. Label more test pictures before you act on it."
        )
    return " ".join(sentences)


def _more_data(row: Mapping[str, Any], is_novel: bool) -> str:
    """Empty if the class had plenty, or if nobody knows what the model trained on."""
    boxes, mentions = row["training_boxes"], row["caption_mentions"]
    if boxes is None or boxes >= FEW_TRAINING_BOXES:
        return ""
    had = f"It had {_count(boxes, 'training box', 'training boxes')}"
    if mentions is not None:
        had += f" and {_count(mentions, 'caption mention', 'caption mentions')}"
    if boxes:
        return f"{had}, so label more boxes of it."
    if (mentions or 0) < FEW_MENTIONS:
        return f"{had}, so add captions that name it{'' if is_novel else ', or boxes of it'}."
    if is_novel:  # boxes would spoil the test
        return f"{had}. Train longer on captions, or add some that show it on its own."
    return f"{had}. Captions were not enough, so label some boxes of it."


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}" if number else f"no {many}"
