"""The benchmarks' baselines do the same work as our detectors. Nothing is timed."""

import pytest

from mmcdet.benchmarks.stock.step import stock_trainer
from mmcdet.benchmarks.training import (
    OVCOCO,
    OVLVIS,
    UNFEDERATED,
    Bench,
    loaded_steps,
    step_differences,
)
from mmcdet.modeling.backbones.resnet import FoldedResNet

SMALL = {
    "INPUT.MIN_SIZE_TRAIN": [96],
    "INPUT.MIN_SIZE_CAPTIONS": [96],
    "INPUT.RESIZE_CROP.SIDE": 128,
    "INPUT.RESIZE_CROP.CAPTION_SIDE": 64,
    "MODEL.DEVICE": "cpu",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MMCDET.NUM_REGIONS": 3,
    "MMCDET.TEACHER.LAYERS": 1,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.CAPTIONS_PER_BATCH": 2,
}


@pytest.mark.parametrize("config", [OVCOCO, OVLVIS])
def test_a_step_equals_stock_detectron2s(config, algorithms, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("mmcdet.benchmarks.made_up.random_text_encoder", lambda *_: tiny_bert)
    bench = Bench(tmp_path, [item for pair in SMALL.items() for item in pair], repeats=1)
    ours = bench.trainer(config, "stage2", 5, "TEXT.ENCODER", "bert", *UNFEDERATED)
    stock = stock_trainer(ours)
    assert [
        any(isinstance(layer, FoldedResNet) for layer in detector.modules())
        for detector in (ours.method.detector, stock.detector)
    ] == [True, False]
    differences = step_differences(ours, stock, *loaded_steps(ours, ours.data.sources, 1))
    assert differences["loss difference"] < 1e-5
    assert differences["backbone gradient difference"] < 1e-2  # a few ReLUs fall the other way
