"""Worked cases of the Open Images protocol. With no pictures, boxes are fractions of the sides."""

import csv
import json

import pytest
from PIL import Image

from mmcdet.cli import main
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.datasets import load_training_boxes

CLASSES = ["Animal", "Dog", "Cat", "Pet", "Paw"]
HIERARCHY = {
    "LabelName": "/m/root",
    "Subcategory": [
        {
            "LabelName": "/m/Animal",
            "Subcategory": [
                {"LabelName": "/m/Dog", "Part": [{"LabelName": "/m/Paw"}]},
                {"LabelName": "/m/Cat"},
            ],
        },
        {"LabelName": "/m/Pet", "Subcategory": [{"LabelName": "/m/Dog"}]},
    ],
}
LEFT, RIGHT, WHOLE = [0, 0, 0.4, 1], [0.6, 0, 0.4, 1], [0, 0, 1, 1]


def evaluate(folder, files, rows):
    (folder / "rows.json").write_text(json.dumps(rows))
    dataset = json.dumps(
        {"name": "oid", "images": ""} | {key: str(path) for key, path in files.items()}
    )
    main(
        [
            "eval",
            "--predictions",
            str(folder / "rows.json"),
            "--dataset",
            dataset,
            "--overwrite",
            "--output",
            str(folder),
        ]
    )
    return json.loads((folder / "results.json").read_text())["oid"]


def scores(folder, boxes, labels, found, **more):
    """boxes: image, class, xywh, is a group. labels: image, class, 0 or 1. found: best first."""
    contents = {
        "boxes": "ImageID,Source,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\r\n"
        + "".join(
            f"{i},x,/m/{c},{x},{x + w},{y},{y + h},{g}\r\n" for i, c, (x, y, w, h), g in boxes
        ),
        "labels": "ImageID,LabelName,Confidence\n"
        + "".join(f"{i},/m/{c},{v}\n" for i, c, v in labels),
        "class_names": "".join(f"/m/{name},{name}\n" for name in CLASSES),
        "hierarchy": json.dumps(HIERARCHY),
    }
    files = {key: folder / f"{key}.csv" for key in contents}
    for key, text in contents.items():
        files[key].write_text(text, "utf-8-sig", newline="")
    rows = [
        {
            "image_id": image,
            "category_id": CLASSES.index(name) + 1,
            "bbox": box,
            "score": 1 - rank / 1000,
        }
        for rank, (image, name, box) in enumerate(found)
    ]
    return {
        name: own["AP50"] for name, own in evaluate(folder, files | more, rows)["per_class"].items()
    }


def test_a_box_counts_for_every_ancestor_but_not_for_what_it_is_part_of(tmp_path):
    boxes = [("a", "Dog", LEFT, 0), ("a", "Cat", RIGHT, 0), ("a", "Paw", WHOLE, 0)]
    found = [("a", "Dog", LEFT), ("a", "Animal", RIGHT), ("a", "Pet", LEFT)]
    assert scores(tmp_path, boxes, [], found) == {
        "Animal": 50,
        "Dog": 100,
        "Cat": 0,
        "Pet": 100,
        "Paw": 0,
    }


@pytest.mark.parametrize(
    ("label", "wanted"),
    [
        (("b", "Cat", 0), 100),  # says nothing of dogs
        (("b", "Animal", 1), 100),  # some animal, which need not be a dog
        (("b", "Dog", 0), 50),
        (("b", "Animal", 0), 50),  # no animal, so no dog
        (("b", "Dog", 1), 50),
    ],
)
def test_a_detection_is_false_only_where_its_class_was_verified(tmp_path, label, wanted):
    found = [("b", "Dog", LEFT), ("a", "Dog", LEFT)]
    assert scores(tmp_path, [("a", "Dog", LEFT, 0)], [label], found)["Dog"] == wanted


def test_detections_in_a_group_merge_into_one(tmp_path):
    boxes = [("a", "Cat", LEFT, 1), ("a", "Cat", RIGHT, 0)]
    inside = [("a", "Cat", [0.1, y, 0.1, 0.1]) for y in (0.1, 0.4, 0.7)]
    mostly_outside = ("a", "Cat", [0.36, 0, 0.1, 0.1])
    assert scores(tmp_path, boxes, [], [*inside, ("a", "Cat", RIGHT)])["Cat"] == 100
    assert scores(tmp_path, boxes, [], inside)["Cat"] == 50
    # True, false, true: precision 1 up to recall 1/2, and then 2/3.
    found = [inside[0], mostly_outside, inside[1], ("a", "Cat", RIGHT)]
    assert scores(tmp_path, boxes, [], found)["Cat"] == pytest.approx(100 * (1 + 2 / 3) / 2)


def test_a_second_detection_of_a_box_is_false_even_if_another_box_is_free(tmp_path):
    boxes = [("a", "Cat", [0, 0, 0.5, 1], 0), ("a", "Cat", [0.1, 0, 0.5, 1], 0)]
    assert scores(tmp_path, boxes, [], [("a", "Cat", [0, 0, 0.5, 1])] * 2)["Cat"] == 50


def test_only_300_detections_of_an_image_count(tmp_path):
    for others, wanted in ((299, 100), (300, 0)):
        found = [("a", "Paw", LEFT)] * others + [("a", "Cat", LEFT)]
        assert scores(tmp_path, [("a", "Cat", LEFT, 0)], [], found)["Cat"] == wanted


def test_with_pictures_boxes_are_in_pixels(tmp_path):
    Image.new("RGB", (200, 50)).save(tmp_path / "a.jpg")
    found = [("a", "Cat", [120, 0, 80, 50])]
    assert scores(tmp_path, [("a", "Cat", RIGHT, 0)], [], found, images=tmp_path)["Cat"] == 100


def test_the_real_sample(shared, tmp_path):
    folder = shared / "data/formats/openimages"
    files = {
        "boxes": folder / "mpeg-vcm/detection_validation_5k_bbox.csv",
        "labels": folder / "mpeg-vcm/detection_validation_labels_5k.csv",
        "class_names": folder / "class-descriptions-boxable.csv",
    }
    names = [
        name.lower().replace(" ", "_")
        for _, name in csv.reader(files["class_names"].read_text().splitlines())
    ]
    rows = []
    for box in csv.DictReader(files["boxes"].read_text().splitlines()):
        left, right, top, bottom = (float(box[key]) for key in ("XMin", "XMax", "YMin", "YMax"))
        names += {box["LabelName"]} - set(names)  # such as "cup", which Open Images lacks
        label = names.index(box["LabelName"])
        rows.append(
            {
                "image_id": box["ImageID"],
                "category_id": label,
                "score": 1 - int(box["IsGroupOf"]) / 2,
            }
        )
        rows[-1]["bbox"] = [left, top, right - left, bottom - top]
    flat = evaluate(tmp_path, files, rows)
    assert flat["protocol"]["images"] == 5000
    assert flat["bbox"]["AP50"] > 99
    # With the hierarchy, parent classes gain true boxes that these rows do not name.
    whole = evaluate(
        tmp_path, files | {"hierarchy": folder / "bbox_labels_600_hierarchy.json"}, rows
    )
    assert (flat["per_class"]["Animal"]["AP50"], whole["per_class"]["Animal"]["AP50"]) == (None, 0)
    assert whole["per_class"]["Zebra"] == flat["per_class"]["Zebra"]


def test_a_class_with_only_a_group_box_is_not_absent_in_training(tmp_path):
    boxes = [("a", "Dog", LEFT, 1), ("a", "Cat", RIGHT, 0)]
    scores(tmp_path, boxes, [("a", "Dog", 1), ("a", "Paw", 0)], [("a", "Cat", RIGHT)])
    files = {key: tmp_path / f"{key}.csv" for key in ("boxes", "labels", "class_names")}
    (record,) = load_training_boxes(resolve_spec({"images": "", **files})).records
    assert record["verified"] == ["Paw"]
