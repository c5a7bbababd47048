"""Small files for the readers' tests."""

import json

import pytest
from PIL import Image

from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import load_captions, load_test_boxes
from mmcdet.data.files import listing

PICTURE = None  # as a file's content: a picture 200 wide and 100 high


def lay_out(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is PICTURE:  # each has its own bytes
            Image.new("L", (200, 100)).save(path, "jpeg", comment=name.encode())
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )


def coco(*files, bbox=(10, 20, 30, 40), **more):
    """A kettle in each picture."""
    return {
        "images": [
            {"id": n, "file_name": file, "width": 200, "height": 100}
            for n, file in enumerate(files)
        ],
        "categories": [{"id": 3, "name": "kettle"}],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 3, "bbox": bbox, **more}
            for n in range(len(files))
        ],
    }


def voc(name="kettle", more=""):
    corners = "<xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax>"
    body = f"<name>{name}</name><bndbox>{corners}</bndbox>{more}"
    return f"<annotation><object>{body}</object></annotation>"


def boxes_of(folder, boxes="labels", images="images", load=load_test_boxes, **more):
    dataset = load(DataSpec("", str(folder / images), str(folder / boxes), **more))
    return {
        record["file"]: [(b["name"], *(round(v, 2) for v in b["bbox"])) for b in record["objects"]]
        for record in dataset.records
    }


def caption_set(folder, captions, images="images"):
    spec = DataSpec("", str(folder / images), captions=str(folder / captions))
    return load_captions(spec, parse=False)


def captions_of(*where):
    return {record["file"]: record["captions"] for record in caption_set(*where).records}


@pytest.fixture
def warnings_given(monkeypatch):
    """A function that gives the warnings since it was last called."""
    messages = []
    monkeypatch.setattr(listing.logger, "warning", lambda _, message: messages.append(message))

    def take():
        listing.warn_once.cache_clear()
        text, messages[:] = "\n".join(messages), []
        return text

    take()
    return take
