"""Imported checkpoints against the outputs of Detic itself."""

import importlib.util
import json

import pytest
import torch
from detectron2.structures import Boxes, Instances
from torch.testing import assert_close

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.cli import main

# As the references' losses were taken: few proposals, and no sampling.
UNSAMPLED = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 64,
    "MODEL.CENTERNET.POST_NMS_TOPK_TRAIN": 64,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 100_000,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 100_000,
}


@pytest.fixture(scope="module")
def tensors(shared):
    spec = importlib.util.spec_from_file_location("tensors", shared / "reference/tensors.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module", params=["c4", "centernet2"])
def reference(request, shared):
    return json.loads((shared / f"reference/detic_{request.param}.json").read_text())


@pytest.fixture(scope="module")
def weights(tensors, reference):
    return tensors.state_dict(reference)


def imported(weights, folder):
    torch.save({"model": weights, "iteration": 89999}, folder / "detic.pth")
    main(["import-detic", str(folder / "detic.pth"), "--output", str(folder / "ours.pth")])
    return TrainedModel(folder / "ours.pth", [item for pair in UNSAMPLED.items() for item in pair])


@pytest.fixture(scope="module")
def model(weights, tmp_path_factory):
    extras = {"pixel_mean": torch.zeros(3), "text_encoder.ln_final.bias": torch.zeros(512)}
    return imported(weights | extras, tmp_path_factory.mktemp("detic"))


def matches_of(wanted, boxes, allowed=True):
    distances = (torch.tensor(wanted["boxes"])[:, None] - boxes).abs().amax(dim=2)
    distance, matches = distances.where(torch.as_tensor(allowed), torch.inf).min(dim=1)
    assert distance.max() < 0.05
    return matches


@torch.no_grad()
def test_proposals(model, tensors, reference):
    detector, wanted = model.detector.eval(), reference["proposals"]
    pixels = (tensors.image() - detector.pixel_mean) / detector.pixel_std
    generator, limits = detector.proposal_generator, torch.tensor([[[448.0, 320] * 2]])
    found = generator.propose(generator(detector.backbone(pixels[None])), limits)
    assert found.mask.sum() == wanted["count"]
    objectness = found.objectness[0] if model.cfg.MODEL.MASK_ON else found.objectness[0].logit()
    matches = matches_of(wanted, found.boxes[0, :55])
    assert_close(objectness[matches], torch.tensor(wanted["objectness"]), rtol=1e-3, atol=0)


def test_detections_and_masks(algorithms, model, tensors, reference):
    (found,) = model.detector.eval().inference([{"image": tensors.image()}], do_postprocess=False)
    wanted = reference["detections"]
    assert len(found) == wanted["count"]
    same_class = torch.tensor(wanted["classes"])[:, None] == found.pred_classes
    found = found[matches_of(wanted, found.pred_boxes.tensor, same_class)]
    assert_close(found.scores, torch.tensor(wanted["scores"]), rtol=1e-3, atol=0)
    if "mask_means" in wanted:
        means = found.pred_masks.mean(dim=(1, 2, 3))
        assert_close(means, torch.tensor(wanted["mask_means"]), rtol=1e-3, atol=0)
    assert "text_encoder" not in vars(model)


@torch.no_grad()
def test_losses(algorithms, model, tensors, reference):
    wanted = reference["training"]
    boxes, classes = Boxes(torch.tensor(wanted["boxes"])), torch.tensor(wanted["classes"])
    instances = Instances((320, 448), gt_boxes=boxes, gt_classes=classes)
    losses = model.detector.train()([{"image": tensors.image(), "instances": instances}])
    assert losses.pop("loss_mask", 0) == 0  # the reference's boxes have no outlines
    # The reference is rounded to five decimals.
    assert {k: v.item() for k, v in losses.items()} == pytest.approx(wanted["losses"], 1e-3, 5e-6)


def test_the_classes_are_named(model):
    names = model.detector.class_names
    assert (names[0], names[-1]) in [("person", "toothbrush"), ("aerosol_can", "zucchini")]


@pytest.mark.parametrize("fault", ["extra", "missing", "shape"])
def test_a_key_that_does_not_fit_is_an_error(weights, fault, tmp_path):
    key = next(key for key in weights if key.endswith("bbox_pred.2.bias"))
    changed = {
        "extra": weights | {"roi_heads.surprise.weight": torch.zeros(1)},
        "missing": {name: value for name, value in weights.items() if name != key},
        "shape": weights | {key: torch.zeros(8)},
    }[fault]
    with pytest.raises(SystemExit, match=r"surprise|regressor\.2\.bias"):
        imported(changed, tmp_path)
    assert not (tmp_path / "ours.pth").exists()
