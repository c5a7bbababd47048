"""What a user of Detectron2 brings along, through the public interface."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FPN, OWL, TINY_MODELS
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import HookBase
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import build_model
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.solver import build_lr_scheduler
from detectron2.structures import Boxes, BoxMode, Instances
from torch.testing import assert_close

import mmcdet
from mmcdet.cli import main
from mmcdet.config import flatten, load_config
from mmcdet.engine.progress import read_metrics


@pytest.fixture
def catalog():
    """Forgets what a test has registered."""
    before = set(DatasetCatalog)
    yield
    for name in set(DatasetCatalog) - before:
        DatasetCatalog.remove(name)
        MetadataCatalog.pop(name, None)


@pytest.fixture
def registered(catalog, scene_specs):
    for name, spec in (("my_train", "demo_boxes"), ("my_val", "demo_val")):
        register_coco_instances(name, {}, scene_specs[spec].boxes, scene_specs[spec].images)
    return {"DATASETS.TRAIN": ["my_train"], "DATASETS.TEST": ["my_val"], "STAGES": ["boxes"]}


class Watcher(HookBase):
    def __init__(self):
        self.calls, self.steps = [], 0

    def before_train(self):
        self.calls.append(("begin", self.trainer.start_iter, self.trainer.max_iter))

    def after_step(self):
        self.steps += 1
        self.calls.append((self.trainer.iter, self.trainer.storage.history("total_loss").latest()))
        self.trainer.storage.put_scalar("watched", self.steps, smoothing_hint=False)

    def after_train(self):
        self.calls.append("end")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_stock_fpn_student_trains_on_a_registered_set_with_a_hook(
    registered, tiny_config_file, tmp_path
):
    hook, settings = Watcher(), registered | {"TEST.EVAL_PERIOD": 2}
    run = mmcdet.train(tiny_config_file(FPN), output=tmp_path, overrides=settings, hooks=[hook])
    rows = read_metrics(tmp_path)
    assert [row["iteration"] for row in rows if "my_val/AP" in row] == [1, 3]
    assert rows[-1]["my_val/AP50"] == run.results["my_val"]["bbox"]["AP50"]
    steps = [(row["iteration"], row["total_loss"]) for row in rows if "watched" in row]
    assert hook.calls == [("begin", 0, 4), *steps, "end"] and len(steps) == 4
    model = mmcdet.Detector.load(run.weights).model
    assert type(model.backbone.bottom_up).__module__.startswith("detectron2")
    assert type(model.roi_heads.stages[0].head.head).__name__ == "FastRCNNConvFCHead"

    hook, settings = Watcher(), settings | {"SOLVER.MAX_ITER": 5}
    mmcdet.train(
        tiny_config_file(FPN), output=tmp_path, overrides=settings, hooks=[hook], resume=True
    )
    assert hook.steps == 5 and len(hook.calls) == 3


def test_a_registered_set_scores_as_its_file_does_and_as_detectron2_does(
    registered, scene_specs, tmp_path
):
    spec, rng = scene_specs["demo_val"], np.random.default_rng(0)
    rows = json.loads(Path(spec.boxes).read_text())["annotations"]
    rows = [
        {key: row[key] for key in ("image_id", "category_id")}
        | {"bbox": (row["bbox"] + rng.uniform(0, 8, 4)).tolist(), "score": rng.random()}
        for row in rows
    ]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    stock = COCOEvaluator("my_val", use_fast_impl=False)
    (ours,) = mmcdet.evaluate(
        dataset="my_val", predictions=path, output=tmp_path / "a", evaluators=[stock]
    ).values()
    (plain,) = mmcdet.evaluate(boxes=spec.boxes, predictions=path, output=tmp_path / "b").values()
    assert 5 < ours["bbox"]["AP"] < 95 and ours["bbox"] == pytest.approx(plain["bbox"])
    assert ours["evaluators"]["bbox"]["AP"] == pytest.approx(ours["bbox"]["AP"])
    main(
        ["eval", "--predictions", str(path), "--dataset", "my_val", "--output", str(tmp_path / "c")]
    )
    assert json.loads((tmp_path / "c/results.json").read_text())["my_val"]["bbox"] == ours["bbox"]


def test_a_registered_set_gives_captions_and_can_withhold_classes(
    registered, scene_folder, tiny_config_file, tmp_path
):
    files = sorted((scene_folder / "captions").glob("*.png"))
    entries = [{"file_name": file, "captions": ["a star beside a ring"]} for file in files]
    DatasetCatalog.register("my_captions", lambda: entries)
    settings = {"DATASETS.CAPTIONS": ["my_captions"], "STAGES": ["stage1"], "SOLVER.MAX_ITER": 1}
    settings["DATASETS.TRAIN"] = [{"like": "my_train", "novel": ["circle"]}]
    run = mmcdet.train(tiny_config_file(), output=tmp_path, overrides=registered | settings)
    diagnosis = run.results["my_val"]["diagnosis"]
    assert diagnosis["star"]["caption_mentions"] == len(files)
    assert diagnosis["circle"]["training_boxes"] == 0 < diagnosis["square"]["training_boxes"]


def test_a_faulty_registered_set_is_named(catalog):
    box = {"bbox": [0, 0, 9, 9], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 3}
    DatasetCatalog.register("mine", lambda: [{"file_name": "a.jpg", "annotations": [box]}])
    with pytest.raises(mmcdet.UserError, match="thing_classes lack a category_id"):
        mmcdet.evaluate(dataset="mine")


def test_proposals_on_a_pyramid_equal_detectron2s(tiny_trainer, algorithms):
    model = tiny_trainer(FPN, MODEL__RPN__PRE_NMS_TOPK_TEST=40).method.detector.eval()
    rpn, features = model.proposal_generator, model.backbone(torch.randn(2, 3, 64, 96))
    maps = [features[name] for name in rpn.in_features]
    for layer in rpn.rpn_head.children():
        torch.nn.init.normal_(layer.weight, std=0.05)
    ours = rpn.propose(rpn(features), torch.tensor([[[96.0, 64, 96, 64]]]), 50)

    logits, deltas = ([own.permute(0, 2, 3, 1) for own in part] for part in rpn.rpn_head(maps))
    boxes = [
        rpn.box_coder.apply_deltas(own.reshape(-1, 4), anchors.tensor.repeat(2, 1)).view(2, -1, 4)
        for own, anchors in zip(deltas, rpn.anchor_generator(maps), strict=True)
    ]
    logits = [own.flatten(1) for own in logits]
    stock = find_top_rpn_proposals(boxes, logits, [(64, 96)] * 2, 0.7, 40, 50, 0, False)
    for own, mask, theirs in zip(ours.boxes, ours.mask, stock, strict=True):
        assert_close(own[mask], theirs.proposal_boxes.tensor)


@pytest.mark.parametrize("name", [*TINY_MODELS, FPN, OWL])
def test_build_model_gives_a_detector_that_trains_and_detects(name, tiny_config_file):
    cfg = mmcdet.load_config(tiny_config_file(name), {"MODEL.DEVICE": "auto"})
    model = build_model(cfg)
    truth = Instances((64, 64), gt_boxes=Boxes(torch.tensor([[5.0, 5, 40, 40]])))
    truth.gt_classes = torch.tensor([1])
    inputs = [{"image": torch.randint(256, (3, 64, 64), dtype=torch.uint8), "instances": truth}]
    with pytest.raises(mmcdet.UserError, match="set_classes"):
        model(inputs)
    model.set_classes(cfg, ["star", "ring"])
    sum(model(inputs).values()).backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
    assert model.eval()(inputs)[0]["instances"].image_size == (64, 64)


@pytest.mark.parametrize("name", ["WarmupCosineLR", "WarmupMultiStepLR"])
@pytest.mark.parametrize("method", ["linear", "constant"])
def test_the_rates_are_detectron2s(name, method, tiny_trainer):
    settings = {"LR_SCHEDULER_NAME": name, "WARMUP_METHOD": method, "WARMUP_ITERS": 3}
    settings |= {"MAX_ITER": 10, "STEPS": [6, 8], "BASE_LR": 0.5}
    ours = tiny_trainer(**{f"SOLVER.{key}": value for key, value in settings.items()}).solver
    stock, optimizer = get_cfg(), torch.optim.SGD([torch.zeros(1)], 0.5)
    stock.SOLVER.update(settings)
    scheduler = build_lr_scheduler(stock, optimizer)
    for step in range(10):
        assert ours.rate(step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_a_key_of_detectron2s_is_honoured_or_refused_with_advice():
    ours, messages = flatten(load_config()), {}
    for key, value in flatten(get_cfg()).items():
        if key not in ours:
            with pytest.raises(mmcdet.UserError, match="is Detectron2's") as caught:
                load_config(None, [key, value])
            messages[key] = str(caught.value)
    assert "come from the data" in messages["MODEL.ROI_HEADS.NUM_CLASSES"]
    assert "INPUT.AUGMENTATIONS" in messages["INPUT.CROP.ENABLED"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}, "TextRCNN"),
        ({"MODEL.RESNETS.NORM": "GN"}, "build_resnet_backbone"),
        ({"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone"}, "MODEL.FPN.IN_FEATURES"),
        ({"MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead"}, "NUM_FC"),
    ],
)
def test_parts_that_do_not_go_together_are_refused_with_advice(settings, advice, tiny_trainer):
    with pytest.raises(mmcdet.UserError, match=advice):
        tiny_trainer(**settings)
