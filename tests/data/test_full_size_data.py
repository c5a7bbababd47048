"""What would stop a long run: its cache, its validation pictures and its starting files."""

import contextlib
import os
import pickle
import resource
import shutil
import signal

import pytest
import torch
from saved_files import PICTURE, coco, lay_out, voc
from saved_files import warnings_given as warnings_given

from mmcdet.checkpoints.imagenet import read_imagenet_weights
from mmcdet.data import audit
from mmcdet.data.builtin import scenes
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.records import RecordFile
from mmcdet.utils.errors import UserError

RECORDS = [{"id": n, "file": f"{n}.jpg"} for n in range(2000)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCDET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def index(builds):
    def build():
        builds.append(1)
        return iter(RECORDS), {"novel": ["kettle"]}

    records = pickle.loads(pickle.dumps(RecordFile.cached("key", build)))  # as a worker gets it
    assert (list(records), records.header) == (RECORDS, {"novel": ["kettle"]})
    return records


@pytest.mark.parametrize("pattern", ["*.records", "*.key"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[:15] + b"\xff" + b[16:]]
)
def test_a_damaged_index_is_built_again(cache, pattern, damage):
    index(builds := [])
    (file,) = cache.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    index(builds)
    index(builds)
    assert len(builds) == 2


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_cache_that_fills_up_is_done_without(cache, warnings_given):
    with files_limited_to(20_000):
        name = index(builds := []).path.name
    assert (index(builds).path.name, builds) == (name, [1])
    assert list((cache / "index").iterdir()) == [] and "MMCDET_CACHE" in warnings_given()


def test_a_cache_that_cannot_be_made_is_done_without(cache, monkeypatch):
    monkeypatch.setattr(scenes.write_scenes, "__defaults__", ({"val": 2},))
    cache.touch()
    assert len(load_test_boxes(resolve_spec("demo_val")).records) == 2


def test_damaged_demo_scenes_are_drawn_again(cache, monkeypatch):
    monkeypatch.setattr(scenes.write_scenes, "__defaults__", ({"val": 2},))
    picture = scenes.cached_scenes() / "val/0001.png"
    whole = picture.read_bytes()
    picture.write_bytes(whole[:100])
    scenes._whole_scenes.cache_clear()  # as in the next command
    assert (scenes.cached_scenes() / "val/0001.png").read_bytes() == whole


def test_an_indexs_name_changes_with_the_labels_and_with_nothing_else(tmp_path):
    def name(folder):
        spec = DataSpec("", str(tmp_path / folder), str(tmp_path / folder))
        return load_test_boxes(spec).records.path.name

    lay_out(tmp_path, {"here/a.jpg": PICTURE, "here/a.xml": voc()})
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    os.utime(tmp_path / "there/a.xml", (0, 0))
    assert name("here") == name("there")
    lay_out(tmp_path, {"there/a.xml": voc("bottle")})
    assert name("here") != name("there")


def test_validation_pictures_are_decoded_until_they_pass(tmp_path, monkeypatch):
    lay_out(tmp_path, {"a.jpg": PICTURE, "b.jpg": PICTURE, "a.json": coco("a.jpg", "b.jpg")})
    dataset = load_test_boxes(DataSpec("val", str(tmp_path), str(tmp_path / "a.json")))
    audit.check_test_pictures(dataset)
    with monkeypatch.context() as patch:
        patch.delattr(audit, "read_record_image")
        audit.check_test_pictures(dataset)
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:-100])
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)val could not be scored: 1 of.*b\.jpg"):
            audit.check_test_pictures(dataset)


def test_open_images_twin_classes_get_their_later_names(tmp_path):
    ids = {"/m/04rmv": "Mouse", "/m/020lf": "Mouse", "/m/076lb9": "Bench", "/m/0cvnqh": "Bench"}
    files = {
        "boxes": "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/020lf,0,1,0,1,0",
        "labels": "ImageID,LabelName,Confidence\na,/m/04rmv,0",
        "class_names": "".join(f"{label},{name}\n" for label, name in ids.items()),
    }
    lay_out(tmp_path, {f"{key}.csv": text for key, text in files.items()})
    dataset = load_test_boxes(DataSpec("", "", **{k: str(tmp_path / f"{k}.csv") for k in files}))
    assert dataset.class_names == ["Mouse", "Computer mouse", "Training bench", "Bench"]
    (record,) = dataset.records
    assert (record["objects"][0]["name"], record["verified"]) == ("Computer mouse", ["Mouse"])


def test_objects365s_last_misspellings(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    content, misspelt = coco("a.jpg"), {91: "Ballon", 190: "Billards", 351: "Noddles"}
    content["categories"] += [{"id": number, "name": name} for number, name in misspelt.items()]
    lay_out(tmp_path, {"objects365/annotations/zhiyuan_objv2_val.json": content})
    names = load_test_boxes(resolve_spec("objects365_v2_val")).class_names
    assert names[1:] == ["Balloon", "Billiards", "Noodles"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pkl_may_hold_tensors_but_no_code_inside_them(tmp_path):
    def read(weights):
        (tmp_path / "r50.pkl").write_bytes(pickle.dumps({"model": weights, "__author__": "x"}))
        return read_imagenet_weights(str(tmp_path / "r50.pkl"))

    weights = {
        "a": torch.randn(3, 2).T,
        "b": torch.nn.Parameter(torch.ones(2)),
        "c": torch.tensor(4),
    }
    found, from_caffe2 = read(weights)
    torch.testing.assert_close(found, weights)
    assert not from_caffe2
    inner = pickle.dumps(Calls(os.mkdir, str(tmp_path / "made")), protocol=2)
    with pytest.raises(UserError, match="cannot read"):
        read({"a": Calls(torch.storage._load_from_bytes, inner)})
    assert not (tmp_path / "made").exists()


def test_a_pth_from_before_zip_files(tmp_path):
    values, file = torch.randn(4, 3), tmp_path / "r50.pth"
    weights = {
        "layer1.0.conv1.weight": values[1:],
        "fc.bias": values[0].half(),
        "fc.weight": values,
    }
    torch.save({"state_dict": weights}, file, _use_new_zipfile_serialization=False)
    found, _ = read_imagenet_weights(str(file))
    torch.testing.assert_close(list(found.values()), list(weights.values()))
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(UserError, match="cut off"):
        read_imagenet_weights(str(file))
