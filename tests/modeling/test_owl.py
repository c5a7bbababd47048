"""OWL as a detector: against transformers, and through each command."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmcdet import Detector, UserError
from mmcdet.cli import main
from mmcdet.data.records import Record
from mmcdet.data.samples import SampleMaker
from mmcdet.data.views.square import Square
from mmcdet.inference.traced_resizing import squared
from mmcdet.modeling.detectors.owl_losses import match
from mmcdet.text.owl_encoder import OwlEncoder

NAMES = ["cat", "red umbrella"]
EXACT = ["TEST.DTYPE", "float32", "MODEL.OWL.NMS_THRESH_TEST", 1, "TEST.DETECTIONS_PER_IMAGE", 999]
both_versions = pytest.mark.parametrize("version", ["owlvit", "owlv2"])


def picture_of(width, height):
    coarse = np.random.default_rng(width).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


@both_versions
@pytest.mark.parametrize("size", [(64, 64), (50, 31), (97, 300), (411, 230)])
def test_scores_and_boxes_equal_transformers(tiny_owls, version, size):
    picture, folder = picture_of(*size), tiny_owls[version]
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    texts = [[f"a photo of a {name}" for name in NAMES]]
    with torch.no_grad():
        outputs = model(**processor(text=texts, images=picture, padding=True, return_tensors="pt"))
    (stock,) = processor.post_process_grounded_object_detection(outputs, -1, [size[::-1]])
    boxes, scores = stock["boxes"].numpy().clip(0, size * 2), outputs.logits[0].sigmoid().numpy()
    is_on_picture = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)

    found = Detector.load(folder, "cpu", EXACT)(picture, NAMES, 0)
    gaps = abs(found.boxes[:, None] - boxes).max(axis=2)
    assert len(found) == 2 * is_on_picture.sum() and gaps.min(axis=1).max() < max(size) / 1000
    assert is_on_picture.all() == (version == "owlvit" or size[0] == size[1])
    # OWLv2's pixels are rounded to bytes here, and not in transformers.
    tolerance = 1e-5 if version == "owlvit" else 5e-3
    assert abs(found.scores - scores[gaps.argmin(axis=1), found.class_ids]).max() < tolerance
    assert scores.std() > 0.05


def test_another_side_interpolates_the_positions_as_transformers_does(tiny_owls):
    picture, folder = picture_of(96, 96), tiny_owls["owlvit"]
    detector = Detector.load(folder, "cpu", [*EXACT, "INPUT.SQUARE.SIDE", 96])
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=["a photo of a cat"], images=picture, do_resize=False, padding=True)
    model = transformers.OwlViTForObjectDetection.from_pretrained(folder)
    outputs = model(**inputs.convert_to_tensors("pt"), interpolate_pos_encoding=True)
    wanted = outputs.logits.sigmoid().flatten().sort(descending=True).values.detach()
    np.testing.assert_allclose(detector(picture, ["cat"], 0).scores, wanted, atol=1e-5)


def test_16_bits_give_nearly_the_same_scores_and_follow_new_weights(tiny_owls):
    exact, quick = (
        Detector.load(tiny_owls["owlvit"], "cpu", [*EXACT, "TEST.DTYPE", dtype])
        for dtype in ("float32", "bfloat16")
    )
    for _ in range(2):
        wanted, ours = (own(picture_of(80, 60), NAMES, 0).scores for own in (exact, quick))
        assert 0 < abs(wanted - ours).max() < 0.03
        weights = {key: value.flip(0) for key, value in exact.model.backbone.state_dict().items()}
        for own in (exact, quick):
            own.model.backbone.load_state_dict(weights)


def test_a_name_is_encoded_once_and_its_article_is_not_doubled(tiny_owls, monkeypatch):
    detector, asked = Detector.load(tiny_owls["owlvit"]), []
    encode = OwlEncoder.encode_phrases
    monkeypatch.setattr(
        OwlEncoder, "encode_phrases", lambda own, names: asked.extend(names) or encode(own, names)
    )
    first, _, second = (detector(picture_of(40, 40), [n], 0) for n in ("cat", "cat", "a cat"))
    assert asked == ["cat", "a cat"]
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-6)


def test_predict_needs_no_weights_and_says_what_came_closest(default_owl, tmp_path, capsys):
    picture_of(80, 60).save("photo.jpg")
    main(["predict", "--classes", "cat,dog", "photo.jpg", "--threshold", "0"])
    rows = json.loads((tmp_path / "output/predict-1/predictions.json").read_text())
    main(["predict", "--classes", "cat,dog", "photo.jpg", "--threshold", "1"])
    best = f"{rows[0]['score']:.3f}, for {rows[0]['category_name']!r}"
    assert f"threshold of 1. The best score below it is {best}" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Say what to find"):
        main(["predict", "photo.jpg"])


def test_its_scores_say_that_it_has_seen_boxes(default_owl, scene_specs, tmp_path):
    spec = scene_specs["demo_val"]
    (tmp_path / "val.json").write_text(Path(spec.boxes).read_text().replace('"star"', '"umbrella"'))
    main(["eval", "--boxes", "val.json", "--images", spec.images, "--novel", "umbrella"])
    protocol = json.loads((tmp_path / "output/eval-1/results.json").read_text())["val"]["protocol"]
    assert protocol["pretrained_detector"].endswith("google/owlvit-base-patch32")
    assert protocol["novel_classes_with_training_boxes"] == ["umbrella"]
    assert "not OV-COCO" in (tmp_path / "output/eval-1/report.html").read_text()


@both_versions
def test_onnx_runtime_finds_the_same(tiny_owls, version, tmp_path):
    options = ["--weights", str(tiny_owls[version]), "--classes", ",".join(NAMES)]
    main(["export", *options, "--threshold", "0", "--output", str(tmp_path / "owl.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "owl.onnx")
    detector = Detector.load(tiny_owls[version], "cpu", ["TEST.DTYPE", "float32"])
    for size in ((50, 31), (97, 300)):
        wanted = detector(picture_of(*size), NAMES, 0)
        boxes, scores, ids = session.run(None, {"image": np.array(picture_of(*size))})
        np.testing.assert_allclose(scores[:5], wanted.scores[:5], atol=3e-3)
        np.testing.assert_allclose(boxes[0], wanted.boxes[0], atol=0.2)
        assert ids[0] == wanted.class_ids[0]


@given(st.integers(1, 200), st.integers(1, 200), st.booleans())
def test_the_graphs_square_is_the_loaders_but_for_rounding(width, height, is_padded):
    picture = picture_of(width, height)
    wanted = SampleMaker(Square(32, is_padded), "RGB", 1).of_picture(picture)
    pixels, size = squared(torch.from_numpy(np.array(picture)), 32, is_padded)
    assert (pixels - wanted.image).abs().max() <= 2
    assert tuple(map(float, size)) == pytest.approx(wanted.extent)


@given(st.integers(0, 999), st.booleans())
def test_a_zoomed_and_flipped_box_stays_on_its_object(seed, is_padded):
    picture = Image.new("RGB", (120, 70))
    picture.paste("white", (40, 20, 70, 50))
    record = Record(id=0, file="", objects=[{"name": "a", "bbox": [40, 20, 30, 30]}])
    maker = SampleMaker(Square(96, is_padded, (0.5, 1.5)), "RGB", 1, flip=True)
    sample = maker.of_picture(picture, record, seed)
    rows, columns = (sample.image[0] > 127).nonzero().T
    drawn = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert sample.image.shape == (3, 96, 96) and (sample.boxes[0] - drawn).abs().max() <= 1.1


def test_boxes_that_compete_get_different_patches_and_padding_gets_none():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.6], [0.8, 0.8, 1, 1]]])
    truth = torch.tensor([[[0, 0, 0.52, 0.52], [0.0] * 4, [0, 0, 0.5, 0.5]]])
    rows = match(torch.zeros(1, 3, 1), boxes, truth, torch.zeros(1, 3, dtype=torch.long))
    assert rows.tolist() == [[1, -1, 0]]
    rows = match(torch.zeros(1, 1, 1), boxes[:, :1], truth, torch.zeros(1, 3, dtype=torch.long))
    assert rows.tolist() == [[-1, -1, 0]]


def test_other_folders_are_refused_by_name(tiny_bert, tiny_owls, tmp_path):
    with pytest.raises(UserError, match="it is a bert, not an OWL"):
        Detector.load(tiny_bert)
    with pytest.raises(UserError, match=r"model_final\.pth"):
        Detector.load(tmp_path)
    folder = shutil.copytree(tiny_owls["owlvit"], tmp_path / "large")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["intermediate_size"] = 10**9
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="far more weights"):
        Detector.load(folder)


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "output").mkdir()
    for path in ("runs/model.pth", "output/model", "model"):
        with pytest.raises(UserError, match="no such checkpoint"):
            Detector.load(path)
