import json
import random

import numpy as np
import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from detectron2.structures.masks import rasterize_polygons_within_box
from helpers import assert_same_values_and_gradients, with_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.testing import assert_close

from mmcdet.checkpoints.imagenet import load_imagenet_weights, read_imagenet_weights
from mmcdet.cli import main
from mmcdet.data.canvas import Canvas
from mmcdet.data.datasets import load_training_boxes
from mmcdet.data.samples import Sample, SampleMaker, SampleText
from mmcdet.data.views.geometry import ResizeCrop
from mmcdet.engine.feed import announce
from mmcdet.methods.federated import draw_counted_classes
from mmcdet.modeling.ops.outlines import Outlines
from mmcdet.modeling.ops.pyramid_pooler import PyramidPooler
from mmcdet.modeling.proposals.centernet import HeatmapProposals

CENTERNET2 = "mmcdet/ovlvis_centernet2.yaml"


def test_pyramid_pooling_equals_detectron2s(algorithms):
    strides = {"p3": 8, "p4": 16, "p5": 32}
    features = {
        name: torch.randn(2, 3, 512 // s, 640 // s, requires_grad=True)
        for name, s in strides.items()
    }
    corners = torch.rand(2, 20, 2) * 400 - 100
    boxes = list(torch.cat([corners, corners + torch.rand(2, 20, 2) * 800], dim=2))
    boxes[0][0] = torch.tensor([0, 0, 224, 224])
    stock = ROIPooler(7, [1 / s for s in strides.values()], 0, "ROIAlignV2")
    wanted = stock(list(features.values()), list(map(Boxes, boxes)))
    ours = PyramidPooler(strides, 3, 7)(features, torch.cat(boxes), torch.arange(40) // 20)
    assert_same_values_and_gradients(ours, wanted, list(features.values()), atol=1e-4, rtol=1e-4)


def test_mask_targets_equal_pycocotools():
    """Concave outlines in several parts, which overlap, and boxes that cut them."""
    rng, samples = np.random.default_rng(0), []

    def star():
        count = rng.integers(4, 30)
        angles = (np.arange(count) + rng.random(count) * 0.9) * 2 * np.pi / count
        rays = np.stack([np.cos(angles), np.sin(angles)], axis=1) * rng.uniform(5, 50, (count, 1))
        return (rng.uniform(30, 70, 2) + rays)[:: rng.choice([1, -1])].round(2).flatten()

    for count in (5, 0, 3):
        polygons = [[star() for _ in range(rng.integers(1, 4))] for _ in range(count)]
        image, boxes = torch.zeros(3, 1, 1), torch.ones(count, 4)
        samples.append(Sample(image, (1, 1), SampleText(0), boxes, polygons))
    canvas = Canvas.of(samples)
    outlines = Outlines(torch.from_numpy(canvas.edges), torch.from_numpy(canvas.edge_counts))
    owners = torch.tensor([0, 4, 2, 16, 18, 1, 3, 17] * 25)
    corners = torch.rand(len(owners), 2) * 60
    boxes = torch.cat([corners, corners + 10 + torch.rand(len(owners), 2) * 70], dim=1)
    ours = outlines.within(boxes, owners, int(outlines.counts.flatten()[owners].sum()), 28)
    wanted = [
        rasterize_polygons_within_box(samples[owner // 8].polygons[owner % 8], box.numpy(), 28)
        for owner, box in zip(owners.tolist(), boxes, strict=True)
    ]
    assert 0.2 < ours.float().mean() < 0.8
    assert (ours != torch.stack(wanted)).sum() <= 3  # of 156,800 cells


def test_federated_classes_are_those_present_and_a_draw_by_root_frequency():
    counts, labels = np.array([1, 1, 1, 100, 400]), [[0], [1], [0, 1, 2]]
    draws = np.stack([draw_counted_classes(labels, counts, 4, 2, seed) for seed in range(600)])
    draws = torch.from_numpy(draws)
    assert torch.equal(draws[:, 0], draws[:, 1])
    assert (draws[:, 2] == torch.tensor([1, 1, 1, 0, 0])).all()
    assert draws[:, 0].mean(dim=0).tolist() == pytest.approx(
        [1, 1, 1 / 31, 10 / 31, 20 / 31], abs=0.05
    )


def test_a_class_that_is_not_drawn_has_no_effect(tiny_trainer):
    trainer = tiny_trainer(CENTERNET2)
    detector, (canvas,) = trainer.method.detector, trainer.steps[0][0].canvases
    targets = detector.targets(canvas, [[0] * len(sample.boxes) for sample in canvas])
    targets.counted_classes = (torch.arange(8) < 3).float().expand(len(canvas), -1)
    vectors = detector.class_vectors.clone().requires_grad_()
    sum(
        detector.box_losses(detector.box_sums(detector.images(canvas), targets, vectors)).values()
    ).backward()
    assert vectors.grad.any(dim=1).tolist() == [True] * 3 + [False] * 5


@settings(max_examples=30)
@given(st.integers(0, 9999))
def test_outlines_follow_their_picture_through_resize_crop(scene_specs, seed):
    dataset = load_training_boxes(scene_specs["demo_boxes"], with_masks=True)
    record = dataset.records[random.Random(seed).randrange(14)]
    sample = SampleMaker(ResizeCrop(160, [0.8, 2.0]), "RGB", 32, flip=True)(dataset, record, seed)
    height, width = sample.image.shape[1:]
    assert max(height, width) <= 160
    background = torch.tensor(Image.open(sample.file).getpixel((0, 0)))[:, None, None]
    painted = ((sample.image - background).abs().amax(dim=0) > 50).numpy()
    outlined = np.zeros_like(painted)
    for polygons in sample.polygons:
        outlined |= (
            mask_tools.decode(
                mask_tools.frPyObjects([p.tolist() for p in polygons], height, width)
            )[..., 0]
            > 0
        )
    assert (outlined ^ painted).sum() <= 0.15 * painted.sum() + 30


def test_the_heatmap_losses_keep_their_weight_beside_captions(tiny_trainer):
    trainer = tiny_trainer(CENTERNET2)
    scalars = trainer.compute_gradients(announce(trainer.steps[0])).read()
    terms = {name: value for name, value in scalars.items() if name.startswith("loss_")}
    wanted = sum(value * (1 if "centernet" in name else 0.5) for name, value in terms.items())
    assert scalars["total_loss"] == pytest.approx(wanted)


def test_the_background_weight_spares_only_cells_outside_every_box():
    shapes = {"map": ShapeSpec(channels=4, stride=8)}
    topk = {"pre_nms_topk": (9, 9), "post_nms_topk": (9, 9), "nms_threshold": 0.9}
    net = HeatmapProposals(shapes=shapes, size_ranges=[[0, 99]], num_convs=0, **topk)
    outputs, gradients = net({"map": torch.randn(1, 4, 6, 6)}), []
    for net.background_weight in (1, 0.25):
        loss = net.sums(outputs, torch.tensor([[[0.0, 0, 24, 24]]]), None)["centernet_agn_neg"]
        gradients += torch.autograd.grad(loss, outputs.logits)
    weights = torch.full((6, 6), 0.25)
    weights[:3, :3] = 1
    assert gradients[0].count_nonzero() == 35
    torch.testing.assert_close(gradients[1], gradients[0] * weights.flatten(), atol=0, rtol=1e-5)


def test_caption_losses_reach_every_cascade_stage(tiny_trainer):
    trainer = tiny_trainer(CENTERNET2, SOLVER__SOURCES=["captions"])
    trainer.compute_gradients(announce(trainer.steps[0])).read()
    heads = trainer.method.detector.roi_heads
    assert [bool(stage.classifier.linear.weight.grad.any()) for stage in heads.stages] == [True] * 3
    assert not any(weight.grad.any() for weight in heads.mask_head.parameters())


def test_a_batch_with_no_boxes_trains(tiny_trainer):
    trainer = tiny_trainer(CENTERNET2)
    shares = trainer.steps[0]
    shares[0] = with_samples(shares[0], boxes=torch.zeros(0, 4), polygons=(), text=SampleText(0))
    scalars = trainer.take_step(announce(shares)).read()
    assert (
        scalars["loss_mask"]
        == scalars["loss_centernet_loc"]
        == 0
        < scalars["loss_centernet_agn_neg"]
    )


def test_a_torchvision_resnet_loads_as_the_backbone(tmp_path):
    import torchvision

    from mmcdet.config import load_config
    from mmcdet.modeling.detector import build_detector

    stock = torchvision.models.resnet50().eval()
    torch.save(
        {"state_dict": stock.state_dict()},
        tmp_path / "r50.pth",
        _use_new_zipfile_serialization=False,
    )
    detector = build_detector(load_config(CENTERNET2, ["MODEL.ROI_BOX_HEAD.FC_DIM", 8]), 8)
    load_imagenet_weights(detector, *read_imagenet_weights(str(tmp_path / "r50.pth")))
    images = torch.randn(1, 3, 64, 64)
    wanted = torch.nn.Sequential(*list(stock.children())[:-2])(images)
    assert_close(detector.backbone.bottom_up(images)["res5"], wanted, rtol=1e-3, atol=1e-2)


def test_mask_ap_equals_pycocotools(scene_specs, tmp_path):
    truth, rng, rows = COCO(scene_specs["demo_val"].boxes), random.Random(0), []
    for annotation in list(truth.anns.values()) * 3:
        pixels = np.roll(truth.annToMask(annotation), rng.randrange(7), axis=0)
        rle = mask_tools.encode(np.asfortranarray(pixels))
        rle["counts"] = rle["counts"].decode()
        rows.append({key: annotation[key] for key in ("image_id", "category_id", "bbox")})
        rows[-1] |= {"segmentation": rle, "score": rng.random()}
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = ["--predictions", str(tmp_path / "rows.json"), "--boxes", scene_specs["demo_val"].boxes]
    main(["eval", *files, "--output", str(tmp_path)])
    ours = json.loads((tmp_path / "results.json").read_text())["instances_val"]["segm"]
    masks_alone = [{key: row[key] for key in row if key != "bbox"} for row in rows]
    scorer = COCOeval(truth, truth.loadRes(masks_alone), "segm")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert [ours[key] for key in ("AP", "AP50", "AP75", "APs", "APm")] == pytest.approx(
        100 * scorer.stats[:5]
    )
    assert 10 < ours["AP"] < 90


def test_a_run_writes_and_scores_masks(tiny_config_file, tmp_path):
    main(["train", "--config-file", tiny_config_file(CENTERNET2), "--output", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())["demo_val"]
    assert "AP50-novel" in results["segm"]
    assert results["protocol"]["test_names_in_concepts"] is True
    row = json.loads((tmp_path / "stage2/predictions.json").read_text())[0]
    assert mask_tools.decode(row["segmentation"]).shape == (128, 128)
