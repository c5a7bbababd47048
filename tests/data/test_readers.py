"""Files as their makers, and people, really write them."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from mmcdet.data.builtin import ovcoco
from mmcdet.data.builtin.catalog import DataSpec, check_present, resolve_spec
from mmcdet.data.datasets import (
    load_captions,
    load_grounding,
    load_test_boxes,
    load_training_boxes,
)
from mmcdet.data.files.images import UnreadableImage, read_image
from mmcdet.data.samples import SampleMaker, read_record_image
from mmcdet.data.steps import Source, Steps
from mmcdet.data.subsets import repeat_factors
from mmcdet.data.views.geometry import ShortSide
from mmcdet.utils.errors import UserError


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        content if isinstance(content, str) else json.dumps(content), encoding, newline=""
    )
    return str(path)


def instances(classes_per_image, names):
    """Category ids count from 1."""
    annotations = [
        {
            "image_id": i,
            "category_id": names.index(name) + 1,
            "bbox": [1, 2, 3, 4],
            "area": 12.0,
            "iscrowd": 0,
        }
        for i, own in enumerate(classes_per_image)
        for name in own
    ]
    return {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.png", "height": 8, "width": 12}
            for i in range(len(classes_per_image))
        ],
        "annotations": [entry | {"id": index + 1} for index, entry in enumerate(annotations)],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
    }


def names_in(dataset):
    return [[box["name"] for box in record["objects"]] for record in dataset.records]


def png(shade):
    encoded = io.BytesIO()
    Image.new("RGB", (12, 8), (shade,) * 3).save(encoded, "png")
    return encoded.getvalue()


def test_the_ovcoco_split_comes_from_the_official_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    content = instances(
        [["cat", "person"], ["cat"], ["hot dog"], []], [*ovcoco.BASE, *ovcoco.NOVEL, "hot dog"]
    )
    for split in ("train", "val"):
        write(tmp_path / f"coco/annotations/instances_{split}2017.json", content)
    assert (len(set(ovcoco.BASE)), len(set(ovcoco.NOVEL))) == (48, 17)
    training, test = (
        load_training_boxes(resolve_spec("ovcoco_train")),
        load_test_boxes(resolve_spec("ovcoco_val")),
    )
    assert (names_in(training), training.class_names) == ([["person"]], ["person"])
    assert (names_in(test), len(test.class_names)) == ([["cat", "person"], ["cat"]], 65)
    assert len(load_test_boxes(resolve_spec("coco_2017_val")).records) == 4
    with pytest.raises(UserError, match=r"(?s)captions_train2017.json.*train2017\n.*val2017\n"):
        check_present(map(resolve_spec, ["coco_captions_2017_train", "ovcoco_val"]))


def test_untidy_json_gives_the_clean_files_boxes(tmp_path):
    clean = instances([["cat", "dog"], [], ["dog"]], ["cat", "dog"])
    untidy = json.loads(json.dumps(clean))
    del untidy["info"]
    untidy["categories"] = [
        {"id": 5, "name": "animals", "supercategory": "none"},
        {"id": 0, "name": "cat", "supercategory": "animals"},
        {"id": 90, "name": "dog", "supercategory": "animals"},
    ]
    for image in untidy["images"]:
        image.update(id=f"im{image['id']}", height="8", width=12.0)
    for index, entry in enumerate(untidy["annotations"]):
        del entry["area"], entry["iscrowd"]
        entry.update(
            id=index,
            image_id=f"im{entry['image_id']}",
            category_id=[0, 90][entry["category_id"] - 1],
        )
    wanted = load_test_boxes(DataSpec("", "", write(tmp_path / "clean.json", clean)))
    for encoding in ("utf-8-sig", "utf-16"):
        found = load_test_boxes(DataSpec("", "", write(tmp_path / "untidy.json", untidy, encoding)))
        assert [r | {"id": 0} for r in found.records] == [r | {"id": 0} for r in wanted.records]
        assert found.class_names == wanted.class_names


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["annotations"][0].update(bbox=[1, 2, -3, 4]), "has the box"),
        (lambda c: c["annotations"][0].update(category_id=7), "category_id 7"),
        (lambda c: c["images"].append(c["images"][0]), "two images"),
        (lambda c: c.pop("categories"), "'categories' is missing"),
        (lambda c: c["categories"][1].update(name="Dog"), "no class named 'dog'"),
    ],
)
def test_bad_json_is_named(tmp_path, damage, message):
    content = instances([["cat"]], ["cat", "dog"])
    damage(content)
    with pytest.raises(UserError, match=message):
        load_training_boxes(DataSpec("", "", write(tmp_path / "bad.json", content), novel=["dog"]))


def test_odd_pictures_read_as_the_plain_one(tmp_path):
    grey = np.arange(96, dtype=np.uint8).reshape(8, 12) * 2
    plain = Image.fromarray(grey).convert("RGB")
    rotation = Image.Exif()
    rotation[0x0112] = 6
    plain.rotate(90, expand=True).save(tmp_path / "exif.png", exif=rotation)
    plain.convert("CMYK").save(tmp_path / "cmyk.tif")
    plain.convert("L").save(tmp_path / "grey.png")
    plain.convert("L").convert("P").save(tmp_path / "palette.png")
    plain.convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    plain.save(tmp_path / "misnamed.jpg", "png")
    for file in tmp_path.iterdir():
        assert np.array_equal(read_image(file, ""), plain), file.name
    (tmp_path / "cut.png").write_bytes((tmp_path / "rgba.png").read_bytes()[:60])
    with pytest.raises(UnreadableImage, match="this one cannot be read"):
        read_image(tmp_path / "cut.png", "this one")


def test_boxes_follow_their_picture_through_resizing_and_flipping(tmp_path):
    picture = Image.new("RGB", (12, 8))
    picture.paste("white", (1, 2, 4, 6))
    picture.save(tmp_path / "0.png")
    dataset = load_training_boxes(
        DataSpec("", str(tmp_path), write(tmp_path / "a.json", instances([["cat"]], ["cat"])))
    )
    maker, lefts = SampleMaker(ShortSide([16, 32], 99), "RGB", 32, flip=True), set()
    for seed in range(40):
        sample = maker(dataset, dataset.records[0], seed)
        white = (sample.image[0] > 127).nonzero().flip(1)
        assert torch.equal(sample.boxes[0], torch.cat([white.amin(0), white.amax(0) + 1]).float())
        lefts.add(sample.boxes[0, 0].item())
        sided = maker(dataset, dataset.records[0] | {"captions": ["the cat on the Left"]}, seed)
        assert sided.boxes[0, 0] < sided.image.shape[2] / 2
    assert lefts == {2, 4, 16, 32}


def test_lvis_v1(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    content = instances([["bow_(weapon)", "cat"], ["bow_(weapon)"]], ["bow_(weapon)", "cat"])
    for category, frequency in zip(content["categories"], "rf", strict=True):
        category["frequency"] = frequency
    for image, folder in zip(content["images"], ["train2017", "val2017"], strict=True):
        address = f"http://images.example/{folder}/{image.pop('file_name')}"
        image.update(coco_url=address, neg_category_ids=[], not_exhaustive_category_ids=[1])
    write(tmp_path / "lvis/lvis_v1_train.json", content)
    whole = load_training_boxes(resolve_spec("lvis_v1_train"))
    assert [whole.path_of(r) for r in whole.records] == [
        tmp_path / "coco/train2017/0.png",
        tmp_path / "coco/val2017/1.png",
    ]
    without_rare = load_training_boxes(resolve_spec("ovlvis_train"))
    assert (names_in(without_rare), without_rare.class_names) == ([["cat"]], ["cat"])


def test_objects365_gets_its_names_mended_and_a_balanced_subset(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    names = ["Person", *(f"class {i}" for i in range(2, 38)), "Moniter/TV"]
    content = instances(
        [["Person"]] * 90 + [["Person", "Moniter/TV"]] * 6 + [["class 2"]] * 4, names
    )
    content["images"][0]["file_name"] = "images/v1/patch0/objects365_v1_0.jpg"
    content["annotations"].append(content["annotations"][-1] | {"category_id": 3, "iscrowd": 1})
    write(tmp_path / "objects365/annotations/zhiyuan_objv2_train.json", content)
    whole = load_training_boxes(resolve_spec("objects365_v2_train"))
    assert whole.class_names == ["Person", "class 2", "Monitor/TV"]
    assert (
        whole.path_of(whole.records[0])
        == tmp_path / "objects365/train/images/v1/patch0/objects365_v1_0.jpg"
    )
    subset = names_in(
        load_training_boxes(resolve_spec({"like": "objects365_v2_train", "subset": 17}))
    )
    assert len(subset) == 17
    assert (subset.count(["class 2"]), subset.count(["Person", "Monitor/TV"])) == (4, 6)


def test_rare_classes_are_repeated(tmp_path):
    for index in range(16):
        (tmp_path / f"{index}.png").write_bytes(png(index))
    content = instances([["cat", "dog"]] + [["cat"]] * 15, ["cat", "dog"])
    dataset = load_training_boxes(DataSpec("", str(tmp_path), write(tmp_path / "a.json", content)))
    repeats = repeat_factors(dataset.records, 9 / 16)
    assert repeats.tolist() == [3] + [1] * 15
    steps = Steps(
        [Source("boxes", [dataset], SampleMaker(ShortSide([8], 99), "RGB", 1), 18, 0, repeats)], 0
    )
    shades = sorted(sample.image[0, 0, 0].item() for sample in steps[5][0].samples)
    assert shades == [0, 0, *range(16)]


def test_goldg(tmp_path):
    captions = [
        "Two young men are holding a red kite , and it flies .",
        "the wooden table",
        "a sky",
    ]
    images = [
        {
            "id": i,
            "file_name": "1.jpg",
            "height": "8",
            "width": "12",
            "caption": caption,
            "tokens_negative": [],
        }
        for i, caption in enumerate(captions)
    ]
    spans = [(0, [[0, 13]]), (0, [[43, 45], [26, 36]]), (1, [[11, 16], [4, 10]]), (2, [])]
    annotations = [
        {
            "id": n,
            "image_id": i,
            "bbox": [n, 1, 2, 2],
            "iscrowd": 0,
            "category_id": 1,
            "tokens_positive": own,
        }
        for n, (i, own) in enumerate(spans)
    ]
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "object"}],
    }
    dataset = load_grounding(DataSpec("", "", write(tmp_path / "goldg.json", content)))
    assert names_in(dataset) == [
        ["two young man", "man", "a red kite", "kite", "it"],
        ["wooden table", "table"],
    ]
    assert [box["bbox"][0] for box in dataset.records[0]["objects"]] == [0, 0, 1, 1, 1]
    assert dataset.records[1]["size"] == [8, 12]
    without = load_grounding(DataSpec("", "", str(tmp_path / "goldg.json"), novel=["Kites"]))
    assert names_in(without)[0] == ["two young man", "man"]
    assert without.records.header["nouns"] == ["man", "table"]
    annotations[0]["tokens_positive"] = [[70, 80]]
    with pytest.raises(UserError, match="outside its caption"):
        load_grounding(DataSpec("", "", write(tmp_path / "goldg.json", content)))


CAPTIONS = [
    '"the best cat , they say',
    "a gone dog",
    "",
    "un café ☕ 🐕 猫",
    'a 6" nail, bent',
    "cats " * 299 + "cats",
]
PRESENT = [1, 3, 4, 5, 6]  # rows that have a picture
WANTED = [(row, CAPTIONS[row - 1]) for row in (1, 4, 5, 6)]


def pairs_in(dataset):
    """Each picture's shade tells its row."""
    return [
        (read_record_image(dataset, r).getpixel((0, 0))[0], *r["captions"]) for r in dataset.records
    ]


def as_spreadsheet(caption):
    return '"' + caption.replace('"', '""') + '"' if '"' in caption or "," in caption else caption


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("", lambda caption: f"{caption}\thttp://a.example/1.jpg\n", "utf-8"),
        ("", lambda caption: f"{caption}\thttp://a.example/1.jpg\tmore\r", "utf-8"),
        ("", lambda caption: f"https://a.example/1 a.jpg\t{caption}\n", "utf-8"),
        ("caption\turl\r\n", lambda caption: f"{caption}\thttp://a.example/1.jpg\r\n", "utf-8-sig"),
        (
            "URL\tCaption\r\n",
            lambda c: f"http://a.example/1.jpg\t{as_spreadsheet(c)}\r\n",
            "utf-16",
        ),
    ],
)
def test_conceptual_captions_tsv(tmp_path, header, row, encoding):
    (tmp_path / "images").mkdir()
    for number in PRESENT:
        (tmp_path / f"images/{number}.jpg").write_bytes(png(number))
    file = write(tmp_path / "cc.tsv", header + "".join(map(row, CAPTIONS)) + row("")[-1], encoding)
    spec = DataSpec("", str(tmp_path / "images"), captions=file)
    dataset = load_captions(spec)
    assert pairs_in(dataset) == WANTED
    assert dataset.records.header["left_out"] == {"missing": 1, "uncaptioned": 1}
    (tmp_path / "images/2.jpg").write_bytes(png(2))
    assert len(load_captions(spec).records) == 5
    (tmp_path / "images/000.jpg").write_bytes(png(0))
    with pytest.raises(UserError, match="count from 1"):
        load_captions(spec)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("un café\thttp://a.example/1.jpg\n", "cp1252", "Save it as UTF-8"),
        ("a\thttp://a.example/1.jpg\n\t\nb\thttp://a.example/2.jpg\n", "utf-8", "row 2 is blank"),
        ("a cat,http://a.example/1.jpg\n", "utf-8", "with a tab between"),
    ],
)
def test_an_ambiguous_tsv_is_named(tmp_path, text, encoding, message):
    file = write(tmp_path / "cc.tsv", text, encoding)
    with pytest.raises(UserError, match=message):
        load_captions(DataSpec("", str(tmp_path), captions=file))


@pytest.mark.parametrize("packed", [False, True])
def test_img2dataset_output(tmp_path, packed):
    for shard, rows in (("00000", PRESENT[:2]), ("00001", PRESENT[2:])):
        for number in rows:
            write(tmp_path / shard / f"{shard}{number:04d}.txt", CAPTIONS[number - 1])
            write(tmp_path / shard / f"{shard}{number:04d}.json", {"status": "success"})
            (tmp_path / shard / f"{shard}{number:04d}.jpg").write_bytes(png(number))
        write(tmp_path / f"{shard}_stats.json", {"count": 3, "successes": len(rows)})
        (tmp_path / f"{shard}.parquet").touch()
        if packed:
            with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
                for file in sorted((tmp_path / shard).iterdir()):
                    archive.add(file, file.name)
            shutil.rmtree(tmp_path / shard)
    spec = DataSpec("", str(tmp_path), captions=str(tmp_path))
    assert pairs_in(load_captions(spec)) == WANTED
    assert load_captions(spec).records.header["left_out"] == {"missing": 1, "uncaptioned": 1}
    if packed:
        (tmp_path / "00001.tar").write_bytes((tmp_path / "00001.tar").read_bytes()[:1600])
        with pytest.raises(UserError, match=r"00001\.tar is not a whole"):
            load_captions(spec)


def test_an_edited_caption_file_is_read_again(tmp_path):
    (tmp_path / "photo.PNG").write_bytes(png(1))
    for caption, encoding in (("a cat\r\n", "utf-8-sig"), ("a big dog", "utf-16")):
        write(tmp_path / "photo.txt", caption, encoding)
        dataset = load_captions(DataSpec("", str(tmp_path), captions=str(tmp_path)))
        assert pairs_in(dataset) == [(1, caption.strip())]


def test_the_real_cc12m_shard(shared):
    folder = str(shared / "data/formats/cc12m-webdataset")
    dataset = load_captions(DataSpec("", folder, captions=folder))
    assert len(dataset.records) == 32
    assert dataset.records[0]["captions"] == ["Red Square is a city square in Moscow, Russia."]
    assert all(read_record_image(dataset, record).width > 100 for record in dataset.records)
