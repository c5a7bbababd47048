"""What bounds a step's speed on a GPU, seen on the CPU: launches, waits, canvases and graphs."""

import collections
import dataclasses
import json

import pytest
import torch
from conftest import DINOV2, OWL, TINY_MODELS, use_gpu_algorithms
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mmcdet.config import load_config
from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.datasets import load_training_boxes
from mmcdet.data.sources import make_source
from mmcdet.data.steps import Steps
from mmcdet.engine.feed import announce
from mmcdet.modeling.compiling import compile_parts

C4, CENTERNET2 = "mmcdet/ovcoco_r50_c4.yaml", "mmcdet/ovlvis_centernet2.yaml"
ATSS, DEFAULT = "aligndet/swin_t.yaml", "quick/coco_mini_clip.yaml"
# The papers' depths, at toy widths.
DEEP = {"MODEL.RESNETS.DEPTH": 50, "MMCDET.TEACHER.LAYERS": 6, "MODEL.CENTERNET.NUM_CONVS": 4}
DEEP |= {"MODEL.ATSS.NUM_CONVS": 4, "MODEL.ATSS.IN_FEATURES": ["p3", "p4", "p5", "p6", "p7"]}
TOGETHER = {"SOLVER.MIXING": "together", "MODEL.BACKBONE.CACHE_GB": 0}
SHAPED_BY_VALUES = ("_local_scalar_dense", "nonzero", "masked_select", "nms", "unique", "bincount")
SIZES = [(64, 48)] * 21 + [(60, 40)] * 13 + [(90, 20), (50, 50)] + [(48, 64)] * 9 + [(20, 90)] * 2


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        self.counts["operations"] += not operator.is_view
        self.counts["waits"] += (
            any(part in name for part in SHAPED_BY_VALUES)
            or any(index is not None and index.dtype == torch.bool for index in indices)
            or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        )
        return operator(*args, **kwargs)


class HostCopies(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_read = name in ("tolist", "numpy", "cpu", "new_tensor")
        self.counts["waits"] += is_read or (name in ("tensor", "as_tensor") and "device" in kwargs)
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "most_operations", "most_waits"),
    [
        (C4, 3300, 5),
        (CENTERNET2, 5000, 6),
        (ATSS, 4500, 0),
        (DEFAULT, 2500, 5),
        (DINOV2, 3500, 5),
        (OWL, 1200, 0),
    ],
)
def test_a_step_takes_few_operations_and_waits_whatever_its_batch(
    name, most_operations, most_waits, tiny_trainer, monkeypatch
):
    use_gpu_algorithms(monkeypatch)
    counts = []
    for boxes, captions in ((2, 4), (12, 20)):
        batch = {"SOLVER.IMS_PER_BATCH": boxes, "SOLVER.CAPTIONS_PER_BATCH": captions}
        trainer = tiny_trainer(name, **DEEP, **TOGETHER, **batch)
        step = announce(trainer.steps[0])
        trainer.take_step(step)  # fills the caches of names
        with Census() as census, HostCopies(census.counts):
            trainer.take_step(step)
        counts.append(census.counts)
    small, large = counts
    assert 500 < large["operations"] <= min(most_operations, 1.03 * small["operations"])
    assert large["waits"] <= most_waits


@pytest.mark.parametrize("name", [C4, CENTERNET2, ATSS, OWL])
def test_the_compiled_parts_have_no_break_and_few_graphs(name, tiny_trainer):
    settings = TOGETHER | {"INPUT.MIN_SIZE_TRAIN": [64], "INPUT.MIN_SIZE_CAPTIONS": [32]}
    plain, compiled = (tiny_trainer(name, **settings) for _ in range(2))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    compile_parts(compiled.method, backend=backend, fullgraph=True)
    for number in range(12):
        step = announce(plain.steps[number])
        losses = compiled.take_step(step).read()
        if number == 0:
            assert losses == pytest.approx(plain.take_step(step).read(), rel=1e-3, abs=1e-6)
            first = len(graphs)
    modules = list(compiled.method.modules())
    assert first >= sum(len(getattr(module, "compiled_methods", ())) for module in modules) / 2
    assert len(graphs) <= 2 * first  # once more, for lengths that were seen to vary


def test_solver_compile_compiles(tiny_trainer, monkeypatch):
    given = []
    monkeypatch.setattr(torch, "compile", lambda method: given.append(method.__name__) or method)
    tiny_trainer(SOLVER__COMPILE=True)
    assert given == ["features", "forward", "sums", "sample", "forward", "sums"]


@pytest.fixture
def mixed_source(tmp_path):
    images = [
        {"id": n, "file_name": f"{n}.png", "width": w, "height": h}
        for n, (w, h) in enumerate(SIZES)
    ]
    for image in images:
        Image.new("RGB", SIZES[image["id"]], "white").save(tmp_path / image["file_name"])
    boxes = [{"image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in range(len(SIZES))]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "thing"}]}
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    dataset = load_training_boxes(DataSpec("mixed", str(tmp_path), str(tmp_path / "boxes.json")))

    def build(*overrides):
        sizes = ["INPUT.MIN_SIZE_TRAIN", [32, 64], "INPUT.MAX_SIZE_TRAIN", 160]
        cfg = load_config(None, [*sizes, "SOLVER.IMS_PER_BATCH", 4, *overrides])
        return make_source(cfg, "boxes", [dataset])

    return build


def test_steps_take_one_orientation_and_still_show_each_picture_once_an_epoch(mixed_source):
    steps = Steps([mixed_source()], seed=0)
    shares = [steps[number][0] for number in range(len(SIZES))]  # four epochs
    shapes = [[tuple(canvas.pixels.shape[1:3]) for canvas in share.canvases] for share in shares]
    assert {size for own in shapes for size in own} == {(32, 160), (160, 32), (64, 160), (160, 64)}
    assert max(map(len, shapes)) <= 2 and sum(len(own) > 1 for own in shapes) <= 7
    assert all(len({min(size) for size in own}) == 1 for own in shapes)
    files = [sample.file for share in shares for sample in share.samples]
    assert [len(set(files[n * len(SIZES) :][: len(SIZES)])) for n in range(4)] == [len(SIZES)] * 4
    for canvas in shares[0].canvases:
        assert canvas.pixels.sum() == 255 * sum(sample.image.numel() for sample in canvas)


@pytest.mark.parametrize("has_groups", [True, False])
def test_a_pictures_canvas_is_the_same_on_any_number_of_ranks(mixed_source, has_groups):
    source = mixed_source("INPUT.SHAPE_GROUPS", [1.52])
    source = source if has_groups else dataclasses.replace(source, shapes=None)
    seen = set()
    for number in range(24):
        (whole,) = Steps([source], 0)[number]
        parts = [Steps([source], 0, rank, 3)[number][0] for rank in range(3)]
        sizes = [sample.padded_size for sample in whole.samples]
        assert [sample.padded_size for part in parts for sample in part.samples] == sizes
        assert len(whole.canvases) <= 2
        seen.update(sizes)
    assert ((64, 96) in seen) == has_groups  # no panorama widens the ordinary pictures' canvas


@pytest.mark.parametrize("name", TINY_MODELS)
def test_crowded_batches_are_matched_in_parts_with_the_same_losses(name, tiny_trainer, monkeypatch):
    trainer = tiny_trainer(name, SOLVER__SOURCES=["boxes"])
    whole = trainer.compute_gradients(announce(trainer.steps[0])).read()
    trainer.solver.gradients.values.zero_()
    monkeypatch.setattr("mmcdet.modeling.ops.boxes.PAIRS_AT_ONCE", 1)
    assert_close(trainer.compute_gradients(announce(trainer.steps[0])).read(), whole)
