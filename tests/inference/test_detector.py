"""`mmcdet.Detector`, `mmcdet predict` and `mmcdet export`, on toy models."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import DINOV2, TINY_MODELS
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from torchvision.ops import box_iou

from mmcdet import Detector, UserError
from mmcdet.cli import main
from mmcdet.data.samples import SampleMaker
from mmcdet.data.views.geometry import ShortSide
from mmcdet.engine.feed import announce
from mmcdet.inference.drawing import label_places
from mmcdet.inference.traced_resizing import resized

C4, CASCADE, ATSS, DEFAULT = (
    "mmcdet/ovcoco_r50_c4.yaml",
    "mmcdet/ovlvis_centernet2.yaml",
    "aligndet/swin_t.yaml",
    "quick/coco_mini_clip.yaml",
)
A, B = ["star", "a red ring"], ["moon", "circle", "cross"]
SMALL_SWIN = {
    "MODEL__TIMM__NAME": "swin_tiny_patch4_window7_224",
    "MODEL__TIMM__OPTIONS": [
        *("strict_img_size", False, "embed_dim", 8),
        *("depths", [2, 2, 1, 1], "num_heads", [1, 1, 1, 1]),
    ],
}


@pytest.fixture(scope="module")
def weights(tiny_trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")

    def of(name, **changes):
        path = folder / f"{name.replace('/', '-')}-{len(changes)}.pth"
        if not path.exists():
            trainer = tiny_trainer(name, MODEL__ROI_HEADS__SCORE_THRESH_TEST=0, **changes)
            trainer.take_step(announce(trainer.steps[0])).read()
            trainer.save(path)
        return str(path)

    return of


@pytest.fixture(scope="module")
def detector(weights):
    return Detector.load(weights(C4))


@pytest.fixture(scope="module")
def pictures(scene_folder):
    sizes = [(128, 128), (90, 128), (128, 128), (200, 77), (90, 128)]
    files = sorted((scene_folder / "val").iterdir())
    return [Image.open(file).resize(size) for file, size in zip(files, sizes, strict=True)]


def assert_same(ours, theirs, tolerance=0.0):
    assert len(ours) == len(theirs) > 0
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=tolerance, rtol=0)
    # Two scores that nearly tie may change places.
    for box, label in zip(ours.boxes, ours.class_ids, strict=True):
        same_class = theirs.boxes[theirs.class_ids == label]
        assert np.abs(same_class - box).max(axis=1).min() <= 200 * tolerance


@pytest.mark.parametrize("name", TINY_MODELS)
def test_an_answer_depends_on_neither_the_last_question_nor_the_batch(name, weights, pictures):
    detector = Detector.load(weights(name))
    first, other, again = (detector(pictures, classes, 0, embeddings=True) for classes in (A, B, A))
    assert {label for found in other for label in found.labels} <= set(B)
    for picture, batched, repeated in zip(pictures, first, again, strict=True):
        assert_same(batched, repeated)
        assert_same(batched, detector(picture, A, 0), 1e-4)
        assert batched.size == (picture.height, picture.width)
        assert np.linalg.norm(batched.embeddings, axis=1) == pytest.approx(1, abs=1e-4)
        assert (batched.masks is not None) == (name == CASCADE)
        assert batched.draw().size == picture.size


def test_names_are_encoded_once(weights, pictures, monkeypatch):
    detector = Detector.load(weights(C4))
    encoder, asked = detector._trained.text_encoder, []
    encode = encoder.encode_phrases
    monkeypatch.setattr(
        encoder, "encode_phrases", lambda names: asked.extend(names) or encode(names)
    )
    for classes in (A, B, A):
        detector(pictures, classes)
    assert asked == [*A, "moon"]  # the others had boxes, and are in the checkpoint


def test_every_kind_of_input_gives_the_same(detector, pictures, tmp_path):
    picture, turned = pictures[1], Image.Exif()
    turned[0x0112] = 8
    picture.rotate(-90, expand=True).save(tmp_path / "a.png", exif=turned)
    wanted, pixels = detector(picture, A, 0), np.array(picture)
    singles = [pixels, np.array(picture.convert("RGBA")), tmp_path / "a.png"]
    for given_one in [*singles, str(tmp_path / "a.png"), Image.open(tmp_path / "a.png")]:
        assert_same(detector(given_one, "star, a red ring", 0), wanted)
    for several in (tmp_path, pixels[None], iter([picture])):
        (found,) = detector(several, A, 0)
        assert_same(found, wanted)
    assert detector([], A) == []


def test_two_spellings_of_a_class_find_an_object_once(detector, pictures):
    found = detector(pictures[0], ["Stars", "star"], 0)
    assert_same(found, detector(pictures[0], ["Stars"], 0))
    assert set(found.labels) == {"Stars"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((9, 9, 3))], "must be uint8 RGB"),
        ([np.zeros((3, 9, 9), np.uint8)], "must be uint8 RGB"),
        ([[7]], "not int"),
        (["gone.jpg"], "gone.jpg cannot be read"),
        ([[], []], "from 1 to"),
        ([[], ["star", " "]], "not a class name"),
        ([[], A, 50], "from 0 to 1"),
    ],
)
def test_a_mistaken_call_is_named(detector, arguments, message):
    with pytest.raises(UserError, match=message):
        detector(*arguments)


def write_video(path, pictures, rotation=0):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("png", Fraction(10))
        stream.width, stream.height, stream.pix_fmt = *pictures[0].size, "rgb24"
        stream.set_display_rotation(rotation)
        for picture in pictures:
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode(None))


def test_a_video_gives_its_upright_frames_answers(detector, pictures, tmp_path):
    frames = [pictures[1], pictures[4]]
    write_video(tmp_path / "v.mov", [frame.rotate(-90, expand=True) for frame in frames], 90)
    found = detector(tmp_path / "v.mov", A, 0)
    assert [(own.frame, own.origin.seconds) for own in found] == [(0, 0), (1, 0.1)]
    for own, frame in zip(found, frames, strict=True):
        assert_same(own, detector(frame, A, 0), 1e-4)
    assert found[1].draw() == found[1].draw(frames[1])


def test_a_playlist_named_as_a_video_opens_no_other_file(detector, pictures, tmp_path):
    write_video(tmp_path / "other.mov", pictures[:1])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mov\n")
    with pytest.raises(UserError, match=r"list\.mp4 cannot be read"):
        detector(tmp_path / "list.mp4", A)


def test_predict_goes_on_past_bad_files_and_loses_nothing(weights, pictures, tmp_path, capsys):
    inputs, output = tmp_path / "in", tmp_path / "out"
    (inputs / "sub").mkdir(parents=True)
    for picture, name in zip(pictures, ["a.png", "a.jpg", "sub/a.png"], strict=False):
        picture.save(inputs / name)
    write_video(inputs / "v.mov", [pictures[3]] * 3)
    (inputs / "0.jpg").write_bytes((inputs / "a.jpg").read_bytes()[:700])
    (inputs / "bad.mp4").write_text("no film")
    command = ["predict", str(inputs), "--weights", weights(CASCADE), "--classes", "star,=1+1"]
    command += ["--threshold", "0", "--embeddings", "--output", str(output), "gone.png"]
    main(command)
    assert capsys.readouterr().err.count("skipped: ") == 3

    whole = COCO(output / "annotations.json")
    assert len(whole.imgs) == 6 and len(whole.dataset["info"]["skipped"]) == 3
    rows = json.loads((output / "predictions.json").read_text())
    own = [row for row in rows if row["file_name"] == str(inputs / "a.png")]
    wanted = Detector.load(weights(CASCADE))(inputs / "a.png", ["star", "=1+1"], 0)
    assert [row["category_name"] for row in own] == wanted.labels
    assert [row["bbox"][2] for row in own] == pytest.approx(
        wanted.boxes[:, 2] - wanted.boxes[:, 0], abs=0.02
    )
    assert (whole.annToMask(own[0]) == wanted.masks[0]).all() and len(own[0]["embedding"]) == 24
    assert len(list((output / "drawn").glob("*.jpg"))) == 3
    with av.open(str(output / "drawn/v.mp4")) as video:
        assert [frame.time for frame in video.decode()] == pytest.approx([0, 0.1, 0.2])

    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    with pytest.raises(SystemExit, match="Some inputs lie in"):
        main([*command, str(output / "drawn"), "--overwrite"])
    shutil.rmtree(inputs / "sub")
    main([*command, "--overwrite"])
    assert len(COCO(output / "annotations.json").imgs) == 5


@settings(max_examples=40)
@given(st.integers(1, 150), st.integers(1, 150), st.integers(8, 90), st.integers(0, 40))
def test_the_graphs_resizing_gives_pillows_very_pixels(height, width, short, more):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    maker = SampleMaker(ShortSide([short], short + more), "RGB", 1)
    wanted = maker.of_picture(Image.fromarray(pixels)).image
    assert torch.equal(resized(torch.from_numpy(pixels), short, short + more), wanted.float())


@pytest.mark.parametrize(
    ("name", "changes", "threshold"),
    [
        *((name, {}, 0) for name in (DEFAULT, DINOV2, ATSS, C4)),
        (ATSS, SMALL_SWIN, 0),
        (DEFAULT, {}, 1),
    ],
)
def test_onnx_runtime_matches_pytorch(name, changes, threshold, weights, pictures, tmp_path):
    path, checkpoint = tmp_path / "model.onnx", weights(name, **changes)
    options = ["--classes", ",".join(A), "--threshold", str(threshold), "--output", str(path)]
    main(["export", "--weights", checkpoint, *options])
    session, detector = onnxruntime.InferenceSession(path), Detector.load(checkpoint)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == A
    blank = np.full((50, 70, 3), 255, np.uint8)
    for image in (np.array(pictures[1]), np.array(pictures[3]), blank):
        wanted, ours = detector(image, A, threshold), detector(image, A, threshold)
        ours.boxes, ours.scores, ours.class_ids = session.run(None, {"image": image})
        assert ours.boxes.shape == wanted.boxes.shape and (len(ours) > 0) == (threshold == 0)
        np.testing.assert_allclose(ours.scores, wanted.scores, atol=5e-4)
        if image is not blank and len(ours):  # on a blank picture, many cells tie
            assert_same(ours, wanted, 5e-4)


def test_the_traced_resizing_keeps_its_precision(tmp_path):
    class Resize(torch.nn.Module):
        def forward(self, image):
            return resized(image, 448, 448)

    traced, other = (torch.randint(256, (side, 640, 3), dtype=torch.uint8) for side in (90, 480))
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "opset_version": 17}
    torch.onnx.export(Resize(), (traced,), str(tmp_path / "r.onnx"), dynamo=False, **options)
    (ours,) = onnxruntime.InferenceSession(tmp_path / "r.onnx").run(None, {"x": other.numpy()})
    assert np.array_equal(ours, Resize()(other))


def test_a_repeated_name_keeps_the_later_names_places(detector):
    names, (question,) = detector.questions("star, star, ring", None)
    assert names == ["star", "star", "ring"] and question.class_ids.tolist() == [0, 2]


def test_labels_of_nearby_boxes_do_not_cover_each_other():
    boxes = np.array([[0.0, 0, 90, 90], [2, 1, 92, 91], [4, 0, 88, 95], [5, 5, 90, 90]])
    places = torch.from_numpy(label_places(boxes, [(60, 12)] * 4, (100, 100)))
    assert box_iou(places, places).count_nonzero() == 4 and 0 <= places.min() < places.max() <= 100
