"""`mmcdet convert`, and reading back what the commands write."""

import json
import tarfile

import pytest
from saved_files import PICTURE, boxes_of, caption_set, captions_of, coco, lay_out
from saved_files import warnings_given as warnings_given

from mmcdet.cli import main
from mmcdet.data.datasets import load_training_boxes
from mmcdet.data.samples import read_record_image


@pytest.fixture
def folder(tmp_path, monkeypatch):
    content = coco("a.jpg", "day/b.jpg", "c.jpg", segmentation=[[10, 20, 40, 20, 40, 60]])
    content["categories"].append({"id": 9, "name": "no & thé"})
    content["annotations"][1] |= {"category_id": 9, "bbox": [0.5, 1.25, 199.5, 7]}
    content["annotations"][2] |= {"image_id": 0, "iscrowd": 1}
    lay_out(tmp_path, {f"images/{image['file_name']}": PICTURE for image in content["images"]})
    lay_out(tmp_path, {"a.json": content})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def convert(*options, given=("--boxes", "a.json"), images="images"):
    main(["convert", *given, "--images", images, *options])


@pytest.mark.parametrize("layout", ["coco", "yolo", "voc"])
def test_training_reads_the_same_from_every_format(folder, layout):
    convert("--format", layout, "--output", "new/out")
    before, after = (boxes_of(folder, x, load=load_training_boxes) for x in ("a.json", "new/out"))
    assert after == before and len(before) == 2


def test_coco_keeps_ids_crowds_outlines_and_empty_pictures(folder):
    convert("--output", "out.json")
    given, written = (json.loads((folder / name).read_text()) for name in ("a.json", "out.json"))
    assert (written["images"], written["categories"]) == (given["images"], given["categories"])
    assert [row["iscrowd"] for row in written["annotations"]] == [0, 1, 0]
    assert written["annotations"][0]["segmentation"] == given["annotations"][0]["segmentation"]


def test_captions_are_read_back_also_from_shards(folder):
    lay_out(folder, {"c.csv": "image,caption\nA.JPG,tea\nb.jpg,milk\nA.JPG,more tea\ngone.jpg,x"})
    convert("--output", "out.json", given=("--captions", "c.csv"))
    assert captions_of(folder, "out.json") == {"a.jpg": ["tea", "more tea"], "day/b.jpg": ["milk"]}
    lay_out(folder, {"images/a.txt": "tea"})
    with tarfile.open("0.tar", "w") as archive:
        archive.add("images")
    convert("--output", "tar.json", given=("--captions", "0.tar"), images=".")
    dataset = caption_set(folder, "tar.json", ".")
    assert [read_record_image(dataset, record).size for record in dataset.records] == [(200, 100)]


@pytest.mark.parametrize(
    ("layout", "output"), [("coco", "a.json"), ("coco", "images"), ("yolo", "images"), ("voc", ".")]
)
def test_nothing_is_replaced(folder, layout, output):
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    with pytest.raises(SystemExit, match="exists"):
        convert("--format", layout, "--output", output)
    assert {file: file.read_bytes() for file in folder.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("files", "message"), [(["a.jpg", "../x.jpg"], "not below"), (["a.jpg", "a.png"], "share")]
)
def test_labels_that_have_no_place_of_their_own_leave_nothing_behind(folder, files, message):
    lay_out(folder, {"a.json": coco(*files)})
    with pytest.raises(SystemExit, match=message):
        convert("--format", "yolo", "--output", "out")
    assert sorted(file.name for file in folder.iterdir()) == ["a.json", "images"]


@pytest.mark.parametrize("given", ["images", "./images", "../{name}/images", "{path}/images"])
def test_what_predict_wrote_is_read_with_the_same_images(folder, given, warnings_given):
    given = given.format(name=folder.name, path=folder)
    content = coco(f"{given}/a.jpg", f"{given}/day/b.jpg", *[f"{given}/film.mp4"] * 2, score=0.5)
    for frame, image in enumerate(content["images"][2:]):
        image["frame"] = frame
    lay_out(folder, {"out/annotations.json": content})
    found = boxes_of(folder, "out/annotations.json", load=load_training_boxes)
    assert list(found) == ["a.jpg", "day/b.jpg"]
    assert "film.mp4" in warnings_given()
