"""The benchmarks' baselines do the same work as our detectors. Nothing is timed."""

import pytest

from mmcdet.benchmarks.made_up import made_up_share
from mmcdet.benchmarks.stock_c4 import stock_c4
from mmcdet.benchmarks.stock_centernet2 import stock_centernet2
from mmcdet.benchmarks.stock_step import StockTrainer
from mmcdet.benchmarks.training import FULL_CROPS, OVCOCO, OVLVIS, Bench, step_differences
from mmcdet.modeling import layers

SMALL = {
    "INPUT.MIN_SIZE_TRAIN": [96],
    "INPUT.MIN_SIZE_CAPTIONS": [96],
    "INPUT.RESIZE_CROP.SIDE": 128,
    "INPUT.RESIZE_CROP.CAPTION_SIDE": 64,
    "INPUT.PAD_MULTIPLE_TRAIN": 1,
    "MODEL.DEVICE": "cpu",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MMCDET.NUM_REGIONS": 3,
    "MMCDET.TEACHER.LAYERS": 1,
    "SOLVER.IMS_PER_BATCH": 1,
    "SOLVER.CAPTIONS_PER_BATCH": 2,
}


@pytest.mark.parametrize(("config", "stock_copy"), [(OVCOCO, stock_c4), (OVLVIS, stock_centernet2)])
def test_a_step_equals_stock_detectron2s(
    config, stock_copy, tiny_bert, winograd_from, tmp_path, monkeypatch
):
    monkeypatch.setattr("mmcdet.benchmarks.made_up.random_text_encoder", lambda *_: tiny_bert)
    winograd_from(1)
    bench = Bench(tmp_path, [item for pair in SMALL.items() for item in pair], repeats=1)
    ours = bench.trainer(config, "stage2", 5, "TEXT.ENCODER", "bert", *FULL_CROPS)
    stock = StockTrainer(ours, stock_copy(ours.method.detector))
    assert [
        any(isinstance(layer, layers.Conv2d) for layer in detector.modules())
        for detector in (ours.method.detector, stock.detector)
    ] == [True, False]
    differences = step_differences(ours, stock, list(map(made_up_share, ours.data.sources)))
    assert differences["loss difference"] < 1e-5
    assert differences["backbone gradient difference"] < 1e-2  # a few ReLUs fall the other way
