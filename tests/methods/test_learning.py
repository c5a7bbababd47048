"""Each detector learns the demo's scenes from random weights, and predicts alike in 16 bits."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import mmcdet
from mmcdet.cli import main
from mmcdet.data.builtin import scenes
from mmcdet.data.builtin.catalog import demo_specs

SHORT_RUN = {
    "INPUT.MIN_SIZE_TRAIN": [96],
    "INPUT.MIN_SIZE_TEST": 96,
    "INPUT.RESIZE_CROP.ENABLED": False,
    "DATASETS.TEST_CAPTIONS": [],
    "TEXT.STATES": "static",
    "TEXT.TRAINABLE": False,
    "MODEL.PIXEL_MEAN": [128.0] * 3,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.CLASSIFIER.SCALE": 15,
    "SOLVER.SOURCES": ["boxes"],
    "SOLVER.IMS_PER_BATCH": 6,
    "SOLVER.OPTIMIZER": "AdamW",
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR",
    "SOLVER.WARMUP_ITERS": 20,
    "SOLVER.MAX_ITER": 250,
    "SOLVER.CHECKPOINT_PERIOD": 1000,
    "SOLVER.LOG_PERIOD": 50,
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "full_model",
}
SMALL_RESNET = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
}
MODELS = {
    "mmcdet/ovcoco_r50_c4.yaml": SMALL_RESNET
    | {
        "STAGES": ["stage2"],
        "SOLVER.BASE_LR": 0.005,
        "SOLVER.MAX_ITER": 500,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[30]],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[1.0]],
        "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 6,
    },
    "mmcdet/ovlvis_centernet2.yaml": SMALL_RESNET
    | {
        "STAGES": ["boxes"],
        "SOLVER.MAX_ITER": 160,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
        "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
        "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 5,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
    },
    "aligndet/swin_t.yaml": {
        "MODEL.FPN.OUT_CHANNELS": 32,
        "MODEL.ATSS.IN_FEATURES": ["p3"],
        "MODEL.TIMM.OUT_FEATURES": ["res3", "res4"],
        "ALIGNDET.DETECTION.NUM_CONCEPTS": 8,
        "SOLVER.BASE_LR": 0.008,
        "SOLVER.MAX_ITER": 350,
    },
}
FLOOR = 50  # AP50 on the classes with boxes; an untrained model's is under 1


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    scenes.write_scenes(folder, {"boxes": 300, "grounding": 1, "captions": 1, "val": 20})
    return demo_specs(folder)


@pytest.fixture(scope="module", params=MODELS)
def run(request, specs, tiny_config_file, tmp_path_factory):
    data = {
        f"DATASETS.{key}": [json.loads(json.dumps(dataclasses.asdict(specs[name])))]
        for key, name in (("TRAIN", "demo_boxes"), ("TEST", "demo_val"))
    }
    config = tiny_config_file(request.param, **data | SHORT_RUN | MODELS[request.param])
    folder = tmp_path_factory.mktemp("run")
    main(["train", "--config-file", config, "--output", str(folder)])
    return folder


def test_a_detector_learns(run):
    results = json.loads((run / "results.json").read_text())["demo_val"]
    assert all(results[kind]["AP50-base"] > FLOOR for kind in ("bbox", "segm") if kind in results)


def test_16_bits_find_what_float32_finds_in_any_batch(run, specs):
    def found(dtype, batch):
        settings = ["TEST.DTYPE", dtype, "TEST.IMS_PER_BATCH", batch]
        detector = mmcdet.Detector.load(run / "model_final.pth", "cpu", settings)
        return detector(specs["demo_val"].images, threshold=0)

    def gaps(ours, theirs):
        """From each picture's best detection to the nearest of its class."""
        for own, other in zip(ours, theirs, strict=True):
            distances = abs(other.boxes - own.boxes[0]).max(axis=1)
            row = np.where(other.class_ids == own.class_ids[0], distances, np.inf).argmin()
            yield distances[row], abs(other.scores[row] - own.scores[0])

    exact, alone, batched = found("float32", 4), found("bfloat16", 1), found("bfloat16", 7)
    assert alone[0].boxes.dtype == alone[0].scores.dtype == np.float32
    assert not np.array_equal(exact[0].scores[:1], alone[0].scores[:1])
    for first, second in ((exact, alone), (alone, batched)):
        assert (np.quantile(list(gaps(first, second)), 0.8, axis=0) < [0.5, 0.02]).all()


def test_a_checkpoint_that_names_no_precision_keeps_float32(run, tmp_path):
    content = torch.load(run / "model_final.pth")
    content["config"]["TEST.DTYPE"] = "auto"
    torch.save(content, tmp_path / "new.pth")
    del content["config"]["TEST.DTYPE"]
    torch.save(content, tmp_path / "old.pth")
    loaded = [mmcdet.Detector.load(tmp_path / name, "cpu") for name in ("new.pth", "old.pth")]
    assert [detector.model.test_dtype for detector in loaded] == ["auto", "float32"]
