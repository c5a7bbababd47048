"""YOLO and VOC boxes, caption tables, and keeping test pictures out of training."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import (
    load_captions,
    load_test_boxes,
    load_training_boxes,
    without_pictures_of,
)
from mmcdet.data.subsets import hold_out
from mmcdet.utils.errors import UserError

BOXES = {"a.jpg": [("cat", [10, 5, 20, 10]), ("no", [0, 0, 40, 20])], "sub/b.png": []}
YOLO = "0 0.5 0.5 0.5 0.5\n1 0.5 0.5 1 1\n"
VOC = """<annotation><filename>renamed.jpg</filename><size><width>40</width><height>20</height></size>
<object><name> cat </name><bndbox><xmin>10</xmin><ymin>5</ymin><xmax>30.0</xmax><ymax>15</ymax></bndbox>
<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
</object><object><name>no</name><difficult>1</difficult>
<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>40</xmax><ymax>20</ymax></bndbox></object></annotation>"""  # noqa: E501


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images/sub").mkdir(parents=True)
    (tmp_path / "labels/sub").mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (20, 40)).save(tmp_path / "images/a.jpg", exif=turned)
    Image.new("RGB", (8, 8)).save(tmp_path / "images/sub/b.png")
    (tmp_path / "images/._a.jpg").write_bytes(b"macOS")
    return tmp_path


def boxes_in(folder, load=load_test_boxes):
    dataset = load(DataSpec("", str(folder / "images"), str(folder / "labels")))
    return {r["file"]: [(b["name"], b["bbox"]) for b in r["objects"]] for r in dataset.records}


@pytest.mark.parametrize(
    ("names_file", "names"),
    [
        ("data.yaml", "nc: 2\nnames: [cat, no]"),
        ("data.yaml", "names:\n  1: no\n  0: cat"),
        ("labels/classes.txt", "cat\r\nno\r\n\r\n"),
    ],
)
@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (YOLO, "utf-8"),
        (YOLO.replace("\n", " \r\n\r\n").replace(" ", "\t"), "utf-8-sig"),
        ("0 .25 .25 .75 .25 .5 .75\n1.0 0.5 0.5 1 1 0.9", "utf-16"),
    ],
)
def test_yolo_boxes_lie_on_the_upright_picture(folder, names_file, names, labels, encoding):
    (folder / names_file).write_bytes(names.encode(encoding))
    (folder / "labels/a.txt").write_bytes(labels.encode(encoding))
    assert boxes_in(folder) == BOXES


def test_an_edited_label_is_read_again(folder):
    (folder / "labels/classes.txt").write_text("cat\nno")
    (folder / "labels/a.txt").write_text(YOLO)
    boxes_in(folder)
    (folder / "labels/sub/b.txt").write_text("0 .5 .5 1 1")
    assert boxes_in(folder)["sub/b.png"] == [("cat", [0, 0, 8, 8])]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("a.txt", "2 .5 .5 1 1", r"a.txt, line 1: .* 0 to 1"),
        ("a.txt", "\n0 20 10 20 10", "line 2: .* fractions"),
        ("a.txt", "0 0,5 0,5 0,5 0,5", "line 1"),
        ("a.txt", "0 .5 .5 nan 1", "line 1"),
        ("gone.txt", YOLO, "needs one picture named gone"),
        ("a.xml", "<annotation>", "a.xml is not a Pascal VOC"),
        ("a.xml", VOC.replace("30.0", "3"), "a.xml is not a Pascal VOC"),
    ],
)
def test_a_bad_label_file_is_named(folder, file, text, message):
    (folder / "labels/classes.txt").write_text("cat\nno")
    (folder / "labels" / file).write_text(text)
    with pytest.raises(UserError, match=message):
        boxes_in(folder)


def test_yolo_without_names_is_refused(folder):
    (folder / "labels/a.txt").write_text(YOLO)
    with pytest.raises(UserError, match="no class names"):
        boxes_in(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_voc_boxes_and_difficult_objects(folder, encoding):
    (folder / "labels/a.xml").write_text(VOC, encoding)
    assert boxes_in(folder) == {"a.jpg": BOXES["a.jpg"]}
    assert boxes_in(folder, load_training_boxes) == {"a.jpg": BOXES["a.jpg"][:1]}


CAPTIONS = {"a.jpg": ['a "big" cat, asleep', "un café"], "sub/b.png": ["a dog"]}
ROWS = [
    {"file_name": "a.jpg", "text": CAPTIONS["a.jpg"]},
    {"Image": "sub\\b.png", "caption": "a dog", "id": 3},
    {"file_name": "gone.jpg", "caption": "a cow"},
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", 'image,caption\na.jpg,"a ""big"" cat, asleep"\na.jpg,un café\nsub/b.png,a dog'),
        ("c.csv", 'a.jpg,a "big" cat, asleep\r\n\r\na.jpg,un café\r\nsub/b.png,"a\ndog"\r\n'),
        (
            "c.CSV",
            'My captions;;\nid;Caption ;File name\n1;"a ""big"" cat, asleep";a.jpg\n'
            "2;un café;a.jpg\n;;\n3;a dog;sub\\b.png\n4;;gone.jpg\n",
        ),
        ("c.tsv", 'title\tfilepath\na "big" cat, asleep\ta.jpg\nun café\ta.jpg\na dog\tsub/b.png'),
        ("c.txt", 'a.jpg\ta "big" cat, asleep\na.jpg\tun café\nsub/b.png\t"a dog"\n'),
        ("c.tsv", 'a.jpg\t"a ""big""\tcat, asleep"\r\n"a.jpg"\tun café\r\nsub/b.png\t "a dog" '),
        ("c.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
    ],
)
def test_caption_tables_as_people_save_them(folder, name, text, encoding):
    (folder / name).write_bytes(text.encode(encoding))
    dataset = load_captions(DataSpec("", str(folder / "images"), captions=str(folder / name)))
    assert {record["file"]: record["captions"] for record in dataset.records} == CAPTIONS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.csv", "x,y\n1,2", "needs a header"),
        ("c.csv", 'image,caption\na.jpg,"a cat\nsub/b.png,a dog', "Close each quoted caption"),
        ("c.csv", "caption,image\na cat, asleep,a.jpg", "row 2 has 3 fields"),
        ("c.tsv", "image\tcaption\na.jpg\ta cat\nfast\nasleep", "row 4 has 1 fields"),
        ("c.jsonl", '{"image": "a.jpg", "caption": "a"}\n{"image": "a.jpg"}', "line 2"),
    ],
)
def test_an_ambiguous_table_is_refused(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_captions(DataSpec("", str(folder / "images"), captions=str(folder / name)))


@given(st.lists(st.sets(st.sampled_from("abcde")), max_size=30), st.integers(1, 30), st.randoms())
def test_holding_out_keeps_every_class_and_copies_together(classes, count, rng):
    records = [
        {"file": f"{i // 2}_jpg.rf.{i}.jpg", "objects": [{"name": name} for name in names]}
        for i, names in enumerate(classes)
    ]
    train, held = hold_out(records, count)
    assert len(train) + len(held) == len(records) and len(held) <= count + 1
    assert {box["name"] for r in train for box in r["objects"]} == set().union(*classes)
    assert not {r["file"].split("_")[0] for r in train} & {r["file"].split("_")[0] for r in held}
    shuffled = hold_out(rng.sample(records, len(records)), count)[1]
    assert sorted(r["file"] for r in shuffled) == sorted(r["file"] for r in held)


def test_a_renamed_test_picture_is_not_trained_on(scene_specs, tmp_path):
    test = load_test_boxes(scene_specs["demo_val"])
    shutil.copy(test.path_of(test.records[2]), tmp_path / "copy.png")
    Image.fromarray(np.zeros((9, 9), np.uint8)).save(tmp_path / "other.png")
    for name in ("copy", "other"):
        (tmp_path / f"{name}.txt").write_text("a star")
    captions = load_captions(DataSpec("", str(tmp_path), captions=str(tmp_path)))
    assert [r["id"] for r in without_pictures_of([test], captions).records] == ["other"]
    shutil.copy(test.path_of(test.records[0]), tmp_path / "other.png")  # under the same index
    with pytest.raises(UserError, match="also a test picture"):
        without_pictures_of([test], captions)


def test_pictures_of_one_length_are_told_apart(tmp_path):
    def pictures(name, shades):
        (folder := tmp_path / name).mkdir()
        for shade in shades:
            Image.new("L", (4, 4), shade).save(folder / f"{shade}.bmp")
            (folder / f"{shade}.txt").write_text("a star")
        return load_captions(DataSpec("", str(folder), captions=str(folder)))

    kept = without_pictures_of([pictures("test", [2, 4, 9])], pictures("train", range(5)))
    assert [record["id"] for record in kept.records] == ["0", "1", "3"]
