import dataclasses
import json
import os
import string
from pathlib import Path

import pytest
import torch
import yaml
from detectron2.utils.file_io import PathManager
from hypothesis import settings

from mmcdet.data.builtin import scenes
from mmcdet.data.builtin.catalog import demo_specs
from mmcdet.utils.hub import DEFAULT_WEIGHTS

SHARED = Path(__file__).parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
PathManager.set_logging(False)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("MMCDET_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["for a CPU", "for a GPU"])
def algorithms(request, monkeypatch):
    """Runs a test with each device's algorithms, both on the CPU."""
    if request.param == "for a GPU":
        use_gpu_algorithms(monkeypatch)


def use_gpu_algorithms(monkeypatch):
    monkeypatch.setattr("mmcdet.utils.devices.needs_fixed_shapes", lambda like: True)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference outputs and sample data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "an", "under", "above", "beside"]
    words += [*scenes.SHAPES, *string.ascii_lowercase, *"[],"]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        initializer_range=0.2,
    )
    BertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    import open_clip
    import safetensors.torch

    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
        "text_cfg": {"context_length": 77, "width": 16, "heads": 2, "layers": 1},
    }
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    weights = open_clip.CLIP(**config).state_dict()
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return str(folder)


@pytest.fixture(scope="session")
def tiny_owls(tmp_path_factory):
    """By version, folders as transformers saves them."""
    from mmcdet.benchmarks.owl import save_random_owl

    sizes = {"intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"hidden_size": 24, "max_position_embeddings": 32}
    vision = sizes | {"hidden_size": 32, "image_size": 64, "patch_size": 8}
    folders = {version: tmp_path_factory.mktemp(version) for version in ("OwlViT", "Owlv2")}
    for version, folder in folders.items():
        save_random_owl(folder, version, text, vision)
    return {version.lower(): folder for version, folder in folders.items()}


@pytest.fixture
def default_owl(tiny_owls, tmp_path, monkeypatch):
    """A working folder in which the default model's name is a toy's folder."""
    (tmp_path / DEFAULT_WEIGHTS).parent.mkdir()
    (tmp_path / DEFAULT_WEIGHTS).symlink_to(tiny_owls["owlvit"])
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def scene_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    scenes.write_scenes(folder, {"boxes": 14, "grounding": 6, "captions": 20, "val": 5})
    return folder


@pytest.fixture(scope="session")
def scene_specs(scene_folder):
    return demo_specs(scene_folder)


@pytest.fixture(scope="session")
def tiny_settings(tiny_bert, scene_specs):
    """Shrinks any shipped config's data, text encoder and schedule."""
    data = {
        "TRAIN": "demo_boxes",
        "GROUNDING": "demo_grounding",
        "CAPTIONS": "demo_captions",
        "TEST": "demo_val",
        "TEST_CAPTIONS": "demo_val_captions",
    }
    entries = {
        key: json.loads(json.dumps(dataclasses.asdict(scene_specs[name])))
        for key, name in data.items()
    }
    return {f"DATASETS.{key}": [entry] for key, entry in entries.items()} | {
        "DATALOADER.NUM_WORKERS": 0,
        "INPUT.MIN_SIZE_TRAIN": [64, 96],
        "INPUT.MIN_SIZE_CAPTIONS": [48, 80],
        "INPUT.MIN_SIZE_TEST": 64,
        "TEXT.ENCODER": "bert",
        "TEXT.MODEL": tiny_bert,
        "CONCEPTS.MIN_COUNT": 2,
        "MODEL.DEVICE": "cpu",
        "TEST.DTYPE": "float32",
        "MODEL.WEIGHTS": "",
        "MODEL.PIXEL_STD": [57.0, 57.0, 57.0],
        "MODEL.TIMM.PRETRAINED": False,
        "SOLVER.IMS_PER_BATCH": 3,
        "SOLVER.CAPTIONS_PER_BATCH": 5,
        "SOLVER.BASE_LR": 0.001,
        "SOLVER.EPOCHS": 0,
        "SOLVER.MAX_ITER": 4,
        "SOLVER.WARMUP_ITERS": 1,
        "SOLVER.LOG_PERIOD": 1,
        "SOLVER.CHECKPOINT_PERIOD": 2,
    }


TINY_RESNET_AND_TEACHER = {
    "MODEL.RESNETS.DEPTH": 26,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 12,
    "MMCDET.NUM_REGIONS": 8,
    "MMCDET.TEACHER.LAYERS": 2,
    "MMCDET.TEACHER.HEADS": 2,
    "MMCDET.TEACHER.WIDTH": 16,
    "MMCDET.TEACHER.FEEDFORWARD": 16,
    "MMCDET.TEACHER.REGIONS_PER_CONCEPT": 3,
}
DINOV2 = "quick/coco_mini_best.yaml"
TINY_CLIP_RESNET = ["width_factor", 0.125, "zero_init_last", False]
TINY_LIGHT_HEADS = {
    "MODEL.FUSION.CHANNELS": 16,
    "MODEL.CENTERNET.SIZE_RANGES": [[0, 20], [15, 40], [30, 1000]],
    "MODEL.CENTERNET.POST_NMS_TOPK_TEST": 12,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
}
TINY_FINER_LEVEL = {"MODEL.CENTERNET.SIZE_RANGES": [[0, 10], [8, 20], [15, 40], [30, 1000]]}
TINY_MODELS = {
    "quick/coco_mini_clip.yaml": TINY_LIGHT_HEADS | {"MODEL.TIMM.OPTIONS": TINY_CLIP_RESNET},
    DINOV2: TINY_LIGHT_HEADS
    | {
        "MODEL.TIMM.OPTIONS": ["embed_dim", 16, "num_heads", 2, "img_size", 70],
        "MODEL.CLIP_NAMING.TIMM.OPTIONS": TINY_CLIP_RESNET,
    },
    "aligndet/swin_t.yaml": {
        "MODEL.TIMM.NAME": "test_resnet",
        "MODEL.TIMM.OPTIONS": [],
        "MODEL.FPN.OUT_CHANNELS": 64,
        "MODEL.ATSS.IN_FEATURES": ["p3", "p4", "p5"],
        "MODEL.ATSS.NUM_CONVS": 1,
        "MODEL.ATSS.ANCHOR_SCALE": 3,
        "MODEL.ATSS.SCORE_THRESH_TEST": 0.001,
        "ALIGNDET.DETECTION.NUM_CONCEPTS": 5,
        "ALIGNDET.GROUNDING.NUM_CONCEPTS": 7,
        "ALIGNDET.PROPOSALS.COUNT": 12,
        "SOLVER.IMS_PER_MICRO_BATCH": 0,
        "SOLVER.CAPTIONS_PER_MICRO_BATCH": 0,
    },
    "mmcdet/ovcoco_r50_c4.yaml": TINY_RESNET_AND_TEACHER
    | {
        "MODEL.ANCHOR_GENERATOR.SIZES": [[16, 32]],
        "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 16,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    },
    "mmcdet/ovlvis_centernet2.yaml": TINY_RESNET_AND_TEACHER
    | {
        "INPUT.RESIZE_CROP.SIDE": 96,
        "INPUT.RESIZE_CROP.CAPTION_SIDE": 64,
        "INPUT.RESIZE_CROP.SCALES": [0.6, 1.4],
        "INPUT.PAD_MULTIPLE_TRAIN": 32,
        "MODEL.FPN.OUT_CHANNELS": 32,
        "MODEL.CENTERNET.NUM_CONVS": 1,
        "MODEL.CENTERNET.POST_NMS_TOPK_TRAIN": 30,
        "MODEL.CENTERNET.POST_NMS_TOPK_TEST": 10,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
        "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 7,
        "MODEL.ROI_BOX_HEAD.FED_LOSS_GROUP": 2,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 4,
    },
}
OWL, FPN = "finetune/owl.yaml", "mmcdet/ovcoco_r50_fpn.yaml"
TINY_FPN = TINY_MODELS["mmcdet/ovcoco_r50_c4.yaml"] | {
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.NORM": "GN",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 32,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[8], [16], [32], [64], [128]],
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
}
EVERY_DETECTOR = [*TINY_MODELS, OWL]


@pytest.fixture(scope="session")
def tiny_config_file(tiny_settings, tiny_clip, tiny_owls, tmp_path_factory):
    """Writes a paper's config with a toy model, and gives its path."""
    from mmcdet.workflows.own_data import load_recipe

    def write(name="mmcdet/ovcoco_r50_c4.yaml", **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        clip = {"TEXT.ENCODER": "clip", "TEXT.MODEL": tiny_clip} if "coco_mini" in name else {}
        if name == OWL:
            own = {key: v for key, v in tiny_settings.items() if not key.startswith("TEXT.")}
            own |= {"MODEL.WEIGHTS": str(tiny_owls["owlvit"]), "STAGES": ["blocks"]}
            own |= {"MODEL.OWL.TUNED_BLOCKS": 1, "SOLVER.SOURCES": ["boxes", "captions"]}
        else:
            own = tiny_settings | clip | (TINY_FPN if name == FPN else TINY_MODELS[name])
        if name == DINOV2:  # its `labels` stage needs a trained model
            own |= {"STAGES": ["boxes", "captions"]}
        overrides = own | changes
        cfg = load_recipe(name, [item for pair in overrides.items() for item in pair])
        path = tmp_path_factory.mktemp("config") / "tiny.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(cfg.dump())))
        return str(path)

    return write


@pytest.fixture(scope="session")
def tiny_trainer(tiny_config_file):
    """A trainer for the last stage of a toy config."""
    from mmcdet.config import load_config, stage_config
    from mmcdet.data.sources import load_training_data
    from mmcdet.engine.trainer import Trainer

    def build(*name, **changes):
        cfg = load_config(tiny_config_file(*name, **changes))
        cfg = stage_config(cfg, cfg.STAGES[-1])
        return Trainer(cfg, load_training_data(cfg))

    return build
