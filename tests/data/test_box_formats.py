"""Boxes as annotation tools save them."""

import math

import pytest
from saved_files import PICTURE, boxes_of, coco, lay_out, voc
from saved_files import warnings_given as warnings_given

from mmcdet.data.datasets import load_test_boxes, load_training_boxes
from mmcdet.utils.errors import UserError
from mmcdet.workflows.own_data import OwnFiles, _specs

KETTLE, TURNED = ("kettle", 10, 20, 30, 40), ("kettle", 5, 25, 40, 30)
ROW, OUTLINE = "0 .125 .4 .15 .4", "0 .05 .2 .2 .2 .2 .6 .05 .6"  # both enclose that kettle
NAMES = "names: [kettle, whisk]\n"
ONE = {"images/a.jpg": PICTURE}


@pytest.mark.parametrize(
    ("settings", "row"),
    [
        ("", f"{ROW} 17"),
        ("", f"{ROW} 0.93 17"),
        ("task: detect", f"{ROW} 0.93 1"),
        ("", f"{ROW} .1 .3 2 0 0 0"),
        ("", f"{ROW} .1 .3 1 .1 .4 1 0 0 0"),
        ("kpt_shape: [2, 2]", f"{ROW} .1 .3 .15 .5"),
        ("kpt_shape: [2, 3]", f"{ROW} .1 .3 .97 .15 .5 .12 .88 4"),
        ("", OUTLINE),
        ("", f"{OUTLINE} .9"),
        ("", f"{OUTLINE} .9 12"),
    ],
)
def test_extra_yolo_columns_leave_the_box_alone(tmp_path, settings, row):
    lay_out(tmp_path, ONE | {"data.yaml": NAMES + settings, "labels/a.txt": row})
    assert boxes_of(tmp_path) == {"a.jpg": [KETTLE]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"{ROW} .1 .3 .15 .5", "task: segment"),
        (f"{ROW} .1 .3 .97 .15 .5 .12", "task: segment"),
        (f"{ROW} 0.93 1", "task: segment"),
        (f"{ROW} 1.57", "line 1"),
        (f"{OUTLINE}\n{OUTLINE} .3", "line 2"),
    ],
)
def test_yolo_rows_with_two_readings_are_refused(tmp_path, row, message):
    lay_out(tmp_path, ONE | {"data.yaml": NAMES, "labels/a.txt": row})
    with pytest.raises(UserError, match=message):
        boxes_of(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"labels/labels.txt": "kettle"},
        {"data.yaml": NAMES, "._data.yaml": b"\0\5\x16\xff", "compose.yaml": "a: [\n"},
        {"set.yaml": f"{NAMES}train: images", "a.yaml": "names: [bus]\ntrain: far/train"},
        {"labels/data.yaml": NAMES, "data.yaml": "names: [bus]"},
        {"labels/classes.txt": "kettle", "data.yaml": NAMES},
    ],
)
def test_the_names_file_that_counts(tmp_path, files):
    lay_out(tmp_path, ONE | {"labels/a.txt": ROW} | files)
    assert boxes_of(tmp_path) == {"a.jpg": [KETTLE]}


def test_names_files_that_disagree_are_both_named(tmp_path):
    lay_out(tmp_path, ONE | {"labels/a.txt": ROW, "labels/classes.txt": "bus", "data.yaml": NAMES})
    with pytest.raises(UserError, match=r"classes.txt calls class 0 'bus'.*data.yaml"):
        boxes_of(tmp_path)
    assert boxes_of(tmp_path, class_names=str(tmp_path / "data.yaml")) == {"a.jpg": [KETTLE]}


def test_a_label_with_no_picture_is_left_out_with_a_warning(tmp_path, warnings_given):
    lay_out(tmp_path, ONE | {"data.yaml": NAMES, "labels/a.txt": ROW, "labels/gone.txt": ROW})
    assert boxes_of(tmp_path) == {"a.jpg": [KETTLE]}
    assert "gone.txt" in warnings_given()


def test_a_folder_with_two_formats(tmp_path):
    lay_out(tmp_path, ONE | {"images/b.jpg": PICTURE, "data.yaml": NAMES})
    lay_out(tmp_path, {"labels/a.xml": voc(), "labels/b.txt": ROW})
    with pytest.raises(UserError, match=r"mixes \.xml and \.txt"):
        boxes_of(tmp_path)
    lay_out(tmp_path, {"labels/a.txt": ROW})
    assert boxes_of(tmp_path) == {"a.jpg": [KETTLE], "b.jpg": [KETTLE]}
    lay_out(tmp_path, {"labels/a.txt": "a kettle", "labels/b.txt": "a whisk"})
    assert boxes_of(tmp_path) == {"a.jpg": [KETTLE]}


def splits_of(folder, boxes, images):
    train, val, _ = _specs(OwnFiles(str(folder / boxes), str(folder / images)))
    datasets = load_training_boxes(train), load_test_boxes(val)
    assert all(d.path_of(record).is_file() for d in datasets for record in d.records)
    return ["".join(record["file"][-5] for record in d.records) for d in datasets]


KIND_FIRST, SPLIT_FIRST = ("images/train", "images/val"), ("train/images", "valid/images")


@pytest.mark.parametrize(
    ("settings", "train", "val"),
    [
        ("path: .\ntrain: images/train\nval: images/val", *KIND_FIRST),
        ("path: /content/set\ntrain: [images/train]\nval: images/val", *KIND_FIRST),
        ("train: ../train/images\nval: ../valid/images\ntest: ../test/images", *SPLIT_FIRST),
        ("train: C:\\set\\train\\images\nval: C:\\set\\valid\\images", *SPLIT_FIRST),
        ("train: train.txt\nval: val.txt", "images", "images"),
        ("train: train.txt\nval: val.txt", "mixed", "mixed"),
    ],
)
def test_training_keeps_the_splits_of_a_data_yaml(tmp_path, settings, train, val):
    lay_out(tmp_path, {"data.yaml": NAMES + settings})
    for folder, stems in ((train, "ab"), (val, "cd")):
        for stem in stems:
            label = f"{folder.replace('images', 'labels')}/{stem}.txt"
            lay_out(tmp_path, {f"{folder}/{stem}.jpg": PICTURE, label: ROW})
    lay_out(tmp_path, {"train.txt": f"./{train}/a.jpg\r\n./{train}/b.jpg\r\n"})
    lay_out(tmp_path, {"val.txt": f"/srv/{val}/c.jpg\ndata/{val}/d.jpg"})
    for images in (".", train):
        assert splits_of(tmp_path, "data.yaml", images) == ["ab", "cd"]
    assert list(boxes_of(tmp_path, "data.yaml", ".")) == [f"{val}/c.jpg", f"{val}/d.jpg"]
    assert list(boxes_of(tmp_path, "data.yaml", ".", split="all").values()) == [[KETTLE]] * 4
    with pytest.raises(UserError, match="no split 'test'"):
        boxes_of(tmp_path, "data.yaml", ".", split="test")


def test_a_data_yaml_that_validates_on_its_training_pictures_gets_some_held_out(tmp_path):
    lay_out(tmp_path, {"data.yaml": f"{NAMES}train: images\nval: images"})
    for stem in "abcdefghij":
        lay_out(tmp_path, {f"images/{stem}.jpg": PICTURE, f"labels/{stem}.txt": ROW})
    train, val = splits_of(tmp_path, "data.yaml", "images")
    assert (len(val), sorted(train + val)) == (2, list("abcdefghij"))


@pytest.mark.parametrize("boxes", ["Annotations", "."])
@pytest.mark.parametrize(
    ("lists", "wanted"),
    [
        ({"train": "a", "val": "b", "trainval": "ab", "test": "c", "cat_val": "d"}, ["a", "b"]),
        ({"trainval": "ab", "test": "cd"}, ["ab", "cd"]),
        ({"trainval": "abc", "val": "c"}, ["ab", "c"]),
        ({"Train": "ad", "Validation": "b"}, ["ad", "b"]),
    ],
)
def test_training_keeps_vocs_image_sets(tmp_path, boxes, lists, wanted):
    for stem in "abcd":
        lay_out(tmp_path, {f"JPEGImages/{stem}.jpg": PICTURE, f"Annotations/{stem}.xml": voc()})
    lay_out(tmp_path, {f"ImageSets/Main/{n}.txt": "\n".join(own) for n, own in lists.items()})
    assert splits_of(tmp_path, boxes, "JPEGImages") == wanted


@pytest.mark.parametrize(("encoding", "name"), [("gbk", "水壶"), ("shift_jis", "やかん")])
def test_voc_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>{voc(name)}'
    lay_out(tmp_path, ONE | {"labels/a.xml": text.encode(encoding)})
    assert boxes_of(tmp_path) == {"a.jpg": [(name, *KETTLE[1:])]}


def cvat(shapes):
    image = f'<image id="0" name="task/a.jpg" width="200" height="100">{shapes}</image>'
    return f"<annotations><version>1.1</version>{image}</annotations>"


def labelme(kind, *points):
    shapes = [{"label": "kettle", "shape_type": kind, "points": points}]
    shapes.append({"label": "spout", "shape_type": "point", "points": [[1, 1]]})
    return {"shapes": shapes, "imageWidth": 200, "imageHeight": 100}


CVAT_BOX = '<box label="kettle" xtl="10" ytl="20" xbr="40" ybr="60" rotation="{}"/>'
ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
TILTED = f"<cx>25</cx><cy>40</cy><w>30</w><h>40</h><angle>{math.pi / 2}</angle>"


@pytest.mark.parametrize(
    ("file", "content", "wanted"),
    [
        ("a.json", coco("a.jpg", attributes={"rotation": 270}), TURNED),
        (
            "a.json",
            coco("a.jpg", attributes={"rotation": 30}),
            ("kettle", 2.01, 15.18, 45.98, 49.64),
        ),
        ("labels/a.xml", voc(more=ROTATION), TURNED),
        ("labels/a.xml", voc(more=f"<robndbox>{TILTED}</robndbox>"), TURNED),
        ("labels/annotations.xml", cvat(CVAT_BOX.format(0) + '<tag label="day"/>'), KETTLE),
        ("task.xml", cvat(CVAT_BOX.format(90)), TURNED),
        ("task.xml", cvat('<polygon label="kettle" points="10,20;40,25;20,60"/>'), KETTLE),
        ("labels/a.json", labelme("rectangle", [40, 60], [10, 20]), KETTLE),
        ("labels/a.json", labelme("polygon", [10, 20], [40, 25], [20, 60]), KETTLE),
        ("labels/a.json", labelme("circle", [20, 30], [23, 34]), ("kettle", 15, 25, 10, 10)),
    ],
)
def test_a_drawn_shape_gives_the_box_around_it(tmp_path, file, content, wanted):
    lay_out(tmp_path, ONE | {file: content})
    assert boxes_of(tmp_path, file.partition("/")[0]) == {"a.jpg": [wanted]}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.json", coco("a.jpg", bbox=[0.1, 0.2, 0.5, 0.5]), "fractions"),
        ("a.json", coco("a.jpg") | {"categories": [{"id": 3, "name": None}]}, "3 has no name"),
        ("a.json", coco("a.jpg") | {"categories": [{"id": 3, "name": " "}]}, "3 has no name"),
        ("a.json", coco() | {"images": [{"id": 0, "file_name": "a", "height": math.inf}]}, "size"),
        ("a.json", labelme("rectangle", [1, 1], [2, 2]), "LabelMe file. Give the folder"),
        ("metadata.jsonl", {"file_name": "a.jpg", "objects": {}}, "Hugging Face.* COCO"),
        ("task.xml", "<annotations><track/></annotations>", "CVAT as COCO"),
        ("task.xml", cvat('<mask label="kettle"/>'), "CVAT as COCO"),
        ("data.yaml", f"{NAMES}train: gone/images", "`train: gone/images`, which is not there"),
    ],
)
def test_a_box_file_that_cannot_be_trusted_is_refused(tmp_path, file, content, message):
    lay_out(tmp_path, ONE | {file: content})
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        boxes_of(tmp_path, file)
