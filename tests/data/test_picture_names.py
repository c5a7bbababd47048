"""Finding pictures: names that tools respell, and folders that link to others."""

import pytest
from saved_files import PICTURE, boxes_of, captions_of, coco, lay_out, voc
from saved_files import warnings_given as warnings_given

from mmcdet.data.files.listing import OUTPUT_MARKER, names_below
from mmcdet.inference.inputs import expand
from mmcdet.utils.errors import UserError

STORED = "day/Caf\u00e9 1.JPG"


@pytest.mark.parametrize(
    "written",
    [
        "day/caf\u00e9 1.jpg",
        "day/Cafe\u0301 1.JPG",
        "day/Caf%C3%A9%201.JPG",
        "Caf\u00e9 1.JPG",
        f"images/{STORED}",
        f"/srv/media/upload/7/{STORED}",
        "D:\\work\\day\\Caf\u00e9 1.JPG",
        "/data/local-files/?d=day%2FCaf%C3%A9%201.JPG",
        "https://store.example/day/Caf%C3%A9%201.JPG?signature=a/b",
    ],
)
def test_a_respelt_name_finds_its_picture(tmp_path, written):
    lay_out(tmp_path, {f"images/{STORED}": PICTURE, "images/day/other.jpg": PICTURE})
    lay_out(tmp_path, {"a.json": coco(written), "b.csv": f"image,caption\n{written},tea"})
    lay_out(tmp_path, {"b.json": coco(written, caption="tea")})
    assert list(boxes_of(tmp_path, "a.json")) == [STORED]
    assert captions_of(tmp_path, "b.csv") == captions_of(tmp_path, "b.json") == {STORED: ["tea"]}


@pytest.mark.parametrize("stem", ["DAY/caf\u00e9 1", "day/Cafe\u0301 1", "day/Caf%C3%A9%201"])
def test_a_respelt_label_file_finds_its_picture(tmp_path, stem):
    lay_out(tmp_path, {f"images/{STORED}": PICTURE, f"labels/{stem}.xml": voc()})
    lay_out(tmp_path, {f"images/day/{stem[4:]}.txt": "tea"})
    assert list(boxes_of(tmp_path)) == [STORED]
    assert captions_of(tmp_path, "images") == {STORED: ["tea"]}


@pytest.mark.parametrize(
    ("stored", "written", "message"),
    [
        (["images/a/1.jpg", "images/b/1.jpg"], ["1.jpg"], "could be any of"),
        (["images/1.jpg"], ["a/1.jpg", "b/1.jpg"], "only 1.jpg for both"),
        (["images/1.jpg", "val/1.jpg"], ["val/1.jpg"], "could be any of"),
    ],
)
def test_a_name_that_fits_two_pictures_is_refused(tmp_path, stored, written, message):
    lay_out(tmp_path, dict.fromkeys(stored, PICTURE) | {"a.json": coco(*written)})
    with pytest.raises(UserError, match=message):
        boxes_of(tmp_path, "a.json")


def test_a_missing_picture_is_named_and_found_once_it_is_there(tmp_path, warnings_given):
    lay_out(tmp_path, {"images/b/1.jpg": PICTURE, "a.json": coco("a/1.jpg")})
    assert list(boxes_of(tmp_path, "a.json")) == ["a/1.jpg"]
    assert "a/1.jpg" in warnings_given()
    lay_out(tmp_path, {"images/A/1.jpg": PICTURE})
    assert list(boxes_of(tmp_path, "a.json")) == ["A/1.jpg"]


def test_linked_folders_are_read_once(tmp_path, warnings_given):
    lay_out(tmp_path, dict.fromkeys(["in/real/a.jpg", "disk/b.jpg", "beside.jpg"], PICTURE))
    links = {"far": "../disk", "again": "real", "real/loop": "..", "up": "..", "usb": "../gone"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert list(expand(tmp_path / "in")) == [tmp_path / "in/far/b.jpg", tmp_path / "in/real/a.jpg"]
    assert "usb is a link" in warnings_given()


def test_our_own_output_is_read_only_when_it_is_named(tmp_path):
    lay_out(tmp_path, {"a.jpg": PICTURE, "out/drawn/a.jpg": PICTURE, f"out/{OUTPUT_MARKER}": "[]"})
    assert names_below(tmp_path, {".jpg"}) == ["a.jpg"]
    assert names_below(tmp_path / "out", {".jpg"}) == ["drawn/a.jpg"]
    assert names_below(tmp_path / "out/drawn", {".jpg"}) == ["a.jpg"]
