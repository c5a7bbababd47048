"""The C4 student against stock Detectron2, torchvision, and Detic's own outputs."""

import importlib.util
import json

import pytest
import torch
from detectron2.modeling import ResNet
from detectron2.structures import Boxes, ImageList, Instances
from helpers import assert_same_values_and_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import batched_nms, roi_align

from mmcdet.config import load_config
from mmcdet.modeling.box_heads import Res5Head
from mmcdet.modeling.detector import build_detector
from mmcdet.modeling.registries import build_backbone
from mmcdet.modeling.resnet import resnet_stage
from mmcdet.modeling.roi_align import RoIPooler, box_means
from mmcdet.modeling.selection import best_after_nms

SMALL = ["MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8]


def random_boxes(count, side):
    """Some are tiny, and some reach outside the image."""
    corners = torch.rand(count, 2) * side * 1.2 - side * 0.2
    return torch.cat([corners, corners + torch.rand(count, 2) ** 3 * side], dim=1)


def with_random_norms(module):
    for name, buffer in module.named_buffers():
        buffer.copy_(torch.rand_like(buffer) + (0.5 if name.endswith(("var", "weight")) else -0.5))
    return module


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 4, 7, 14]))
def test_roi_align_equals_torchvisions(seed, height, width, bins):
    torch.manual_seed(seed)
    features = torch.randn(3, 2, height, width, requires_grad=True)
    boxes = [torch.tensor([[0.0, 0, 16, 16]]), torch.zeros(0, 4), random_boxes(9, 16 * width)]
    stock = roi_align(features, boxes, bins, 1 / 16, aligned=True)
    ours = RoIPooler.build(features, boxes, 16, bins)(features)
    assert_same_values_and_gradients(ours, stock, [features], atol=1e-4, rtol=1e-4)
    if bins == 1:
        assert_close(box_means(features, boxes, 16), stock.flatten(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stride_in_1x1", [True, False])
def test_fast_head_equals_the_stock_head(stride_in_1x1):
    cfg = load_config(None, [*SMALL, "MODEL.RESNETS.STRIDE_IN_1X1", stride_in_1x1])
    head = Res5Head(blocks=resnet_stage(cfg, 5), in_feature="res4", stride=16, resolution=14)
    res4 = torch.randn(2, 32, 9, 13, requires_grad=True)
    boxes = [random_boxes(7, 200), random_boxes(4, 200)]
    stock = with_random_norms(head).res5(roi_align(res4, boxes, 14, 1 / 16, aligned=True))
    ours, _ = head({"res4": res4}, boxes)
    inputs = [res4, *head.parameters()]
    assert_same_values_and_gradients(ours, stock.mean(dim=(2, 3)), inputs, atol=1e-4, rtol=1e-4)


def test_folded_backbone_equals_the_stock_one():
    backbone = with_random_norms(build_backbone(load_config(None, SMALL))).double()
    images = torch.randn(2, 3, 50, 70).double()
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    stock = ResNet.forward(backbone, images)["res4"]
    assert_same_values_and_gradients(backbone(images)["res4"], stock, trained)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 4))
def test_lazy_nms_equals_the_start_of_full_nms(seed, count, num_classes):
    torch.manual_seed(seed)
    boxes = torch.tensor([0, 0, 9, 9]) + 8 * torch.rand(300, 4)
    scores, classes = torch.rand(300), torch.randint(num_classes, (300,))
    full = batched_nms(boxes, scores, classes, 0.3)
    assert torch.equal(best_after_nms(boxes, scores, 0.3, count, classes), full[:count])


@pytest.fixture(scope="module")
def detic(shared):
    spec = importlib.util.spec_from_file_location("tensors", shared / "reference/tensors.py")
    tensors = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tensors)
    reference = json.loads((shared / "reference/detic_c4.json").read_text())
    weights = {
        key.replace("roi_heads.res5", "roi_heads.box_head.res5"): value
        for key, value in tensors.state_dict(reference).items()
        if "freq_weight" not in key
    }
    vectors = weights.pop("roi_heads.box_predictor.cls_score.zs_weight").T[:-1]
    unsampled = ["MODEL.RPN.POST_NMS_TOPK_TRAIN", 64, "MODEL.RPN.BATCH_SIZE_PER_IMAGE", 100_000]
    unsampled += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 100_000]
    detector = build_detector(load_config("mmcdet/ovcoco_r50_c4.yaml", unsampled), 512)
    detector.load_state_dict(weights)
    detector.set_vocabulary([str(index) for index in range(80)], vectors)
    return detector, tensors.image(), reference


def assert_each_has_a_match(wanted_boxes, wanted_scores, boxes, scores, allowed=True):
    distances = (torch.tensor(wanted_boxes)[:, None] - boxes).abs().amax(dim=2)
    distance, match = distances.where(torch.as_tensor(allowed), torch.inf).min(dim=1)
    assert distance.max() < 0.05
    assert_close(scores[match], torch.tensor(wanted_scores), rtol=1e-3, atol=0)


@torch.no_grad()
def test_proposals_match_detics(detic):
    detector, image, reference = detic
    images = ImageList(((image - detector.pixel_mean) / detector.pixel_std)[None], [(320, 448)])
    rpn, wanted = detector.eval().proposal_generator, reference["proposals"]
    (found,) = rpn.propose(rpn(detector.backbone(images.tensor)), images.image_sizes)
    assert len(found.boxes) == wanted["count"]
    assert_each_has_a_match(wanted["boxes"], wanted["objectness"], found.boxes[:55], found.logits)


def test_detections_match_detics(detic):
    detector, image, reference = detic
    found, wanted = detector.eval()([{"image": image}])[0]["instances"], reference["detections"]
    assert len(found) == wanted["count"]
    same_class = torch.tensor(wanted["classes"])[:, None] == found.pred_classes
    boxes = found.pred_boxes.tensor
    assert_each_has_a_match(wanted["boxes"], wanted["scores"], boxes, found.scores, same_class)


@torch.no_grad()
def test_losses_match_detics(detic):
    detector, image, reference = detic
    wanted = reference["training"]
    boxes, classes = Boxes(torch.tensor(wanted["boxes"])), torch.tensor(wanted["classes"])
    instances = Instances((320, 448), gt_boxes=boxes, gt_classes=classes)
    losses = detector.train()([{"image": image, "instances": instances}])
    # The reference is rounded to five decimals.
    assert {k: v.item() for k, v in losses.items()} == pytest.approx(wanted["losses"], 1e-3, 5e-6)
