"""A checkpoint is data: its stored config cannot touch files, run code or take the memory."""

import json
import logging
import shutil
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from conftest import TINY_MODELS
from huggingface_hub.errors import RemoteEntryNotFoundError

from mmcdet import Detector, UserError
from mmcdet.checkpoints.stored_settings import check_harmless
from mmcdet.cli import main
from mmcdet.config import flatten, load_config, shipped_configs
from mmcdet.modeling.backbones.timm_backbone import timm_model

C4, CASCADE, ATSS, DEFAULT = (
    "mmcdet/ovcoco_r50_c4.yaml",
    "mmcdet/ovlvis_centernet2.yaml",
    "aligndet/swin_t.yaml",
    "quick/coco_mini_clip.yaml",
)
PICTURE = np.zeros((40, 40, 3), np.uint8)


@pytest.fixture(scope="module")
def saved(tiny_trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def of(name):
        if not (path := folder / Path(name).stem).exists():
            tiny_trainer(name).save(path)
        return path

    return of


@pytest.fixture
def altered(saved, tmp_path):
    """A checkpoint with other settings, or one that has kept such a model."""

    def of(name, settings, is_kept=False):
        content, plain = torch.load(saved(name)), torch.load(saved(name))
        content["config"] |= settings
        torch.save(plain | {"earlier": content} if is_kept else content, tmp_path / "altered.pth")
        return tmp_path / "altered.pth"

    return of


@pytest.fixture
def messages(monkeypatch):
    """What is logged as a warning. Commands take the logger over, so pytest's own misses it."""
    seen = []
    logger = logging.getLogger("mmcdet.utils.hub")
    monkeypatch.setattr(logger, "handle", lambda record: seen.append(record.getMessage()))
    return seen


@pytest.fixture
def largest_weight():
    """The most values that any one weight has taken memory for."""
    sizes = [0]

    def note(module, name, weight):
        sizes.append(0 if weight is None or weight.is_meta else weight.numel())

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        yield lambda: max(sizes)


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.TIMM.OPTIONS": ["cache_dir", "made"]},
        {"MODEL.TIMM.OPTIONS": ["checkpoint_path", "secret.pth"]},
        {"MODEL.TIMM.OPTIONS": ["pretrained_cfg_overlay", {"file": "secret.pth"}]},
        {"MODEL.TIMM.OPTIONS": ["layers", [1, 1, 1, 10**6]]},
        {"MODEL.TIMM.NAME": "local-dir:elsewhere"},
        {"MODEL.CLIP_NAMING.TIMM.NAME": "local-dir:elsewhere"},
        {"MODEL.CLIP_NAMING.TIMM.OPTIONS": ["checkpoint_path", "secret.pth"]},
        {"INPUT.MIN_SIZE_TEST": 100_000},
        {"INPUT.PAD_MULTIPLE_TEST": 100_000},
        {"MODEL.ATSS.TOPK_CANDIDATES_TEST": 10**9},
        {"MODEL.ATSS.NUM_CONVS": 10**5},
        {"TEXT.PROMPTS": ["{}"] * 10_000},
        {"TEXT.PROMPTS": "[&a [x, x], &b [*a, *a]]"},
    ],
    ids=lambda settings: str(settings)[:50],
)
def test_a_harmful_setting_is_refused_in_every_use(
    altered, scene_specs, tmp_path, monkeypatch, settings, is_kept
):
    path, spec = altered(ATSS, settings, is_kept), scene_specs["demo_val"]
    monkeypatch.chdir(tmp_path)
    message = f"is refused: its {min(settings)}"
    with pytest.raises(UserError, match=message):
        Detector.load(path).questions(["a new name"], None)
    with pytest.raises(SystemExit, match=message):
        main(["train", "--weights", str(path), "--boxes", spec.boxes, "--images", spec.images])
    assert list(tmp_path.iterdir()) == [path]


def test_a_user_can_give_a_refused_setting(altered):
    options = ["act_layer", "relu"]
    path = altered(ATSS, {"MODEL.TIMM.OPTIONS": options})
    with pytest.raises(UserError, match="act_layer"):
        Detector.load(path)
    assert len(Detector.load(path, "cpu", ["MODEL.TIMM.OPTIONS", options])(PICTURE, threshold=0))


def test_every_shipped_config_is_within_the_limits():
    paths = list(shipped_configs().glob("*/*.yaml"))
    for path in paths:
        check_harmless(flatten(load_config(path)), {}, path)
    assert len(paths) > len(TINY_MODELS)


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (CASCADE, {"MODEL.ROI_BOX_HEAD.FC_DIM": 2000}),
        (DEFAULT, {"MODEL.FUSION.CHANNELS": 1024}),
        (ATSS, {"MODEL.FPN.OUT_CHANNELS": 1024}),
        (C4, {"MODEL.RESNETS.RES2_OUT_CHANNELS": 1024}),
        (CASCADE, {"MODEL.ROI_BOX_HEAD.FC_DIM": 2_000_000}),
    ],
)
def test_shapes_are_checked_before_memory_is_taken(
    altered, scene_specs, request, name, settings, is_kept
):
    path, spec = altered(name, settings, is_kept), scene_specs["demo_val"]
    largest_weight = request.getfixturevalue("largest_weight")
    with pytest.raises(UserError, match="another architecture"):
        Detector.load(path).questions(["a new name"], None)
    with pytest.raises(SystemExit, match="another architecture"):
        main(["train", "--weights", str(path), "--boxes", spec.boxes, "--images", spec.images])
    assert largest_weight() < (1_000_000 if is_kept else 1)


def test_weights_with_large_shapes_and_no_storage_vouch_for_nothing(altered, largest_weight):
    path = altered(CASCADE, {"MODEL.ROI_BOX_HEAD.FC_DIM": 2_000_000})
    content = torch.load(path)
    for key, value in content["model"].items():
        if key.startswith("roi_heads.stages"):
            shape = [2_000_000 if side == 16 else side for side in value.shape]
            content["model"][key] = torch.zeros(()).expand(shape)
    torch.save(content, path)
    with pytest.raises(UserError, match="far more weights than it holds"):
        Detector.load(path)
    assert largest_weight() < 1_000_000


def test_damage_inside_a_checkpoint_is_noticed(saved, tmp_path):
    path = shutil.copy(saved(C4), tmp_path / "model.pth")
    assert Detector.load(path).classes
    with zipfile.ZipFile(path) as archive:
        weights = [member for member in archive.infolist() if "/data/" in member.filename]
        largest = max(weights, key=lambda member: member.file_size)
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 1000)
        file.write(bytes(100))
    with pytest.raises(UserError, match="is damaged"):
        Detector.load(path)
    with pytest.raises(SystemExit, match="is damaged"):
        main(["import-detic", str(path), "--output", str(tmp_path / "imported.pth")])


@pytest.mark.parametrize(
    "change", [{"saw": None}, {"model": {"a": 1}}, {"threshold": "high"}, {"earlier": [1]}]
)
def test_a_checkpoint_of_another_layout_gives_a_message(saved, tmp_path, change):
    torch.save(torch.load(saved(C4)) | change, tmp_path / "odd.pth")
    with pytest.raises(UserError, match="not a whole checkpoint"):
        Detector.load(tmp_path / "odd.pth")


def test_pytorchs_old_format_is_not_called_damaged(tmp_path):
    torch.save({}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    # An older PyTorch still reads it as data.
    with pytest.raises(UserError, match=r"from before 1\.6|not written by mmcdet"):
        Detector.load(tmp_path / "old.pth")


def with_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_text_encoders_code_is_never_offered(altered, tiny_bert, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda prompt="": asked.append(prompt) or "n")
    folder = shutil.copytree(tiny_bert, tmp_path / "bert")
    (folder / "own.py").write_text("")
    with_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with_json(
        folder / "tokenizer_config.json",
        tokenizer_class="Own",
        auto_map={"AutoTokenizer": ["own.Own", None]},
    )
    with pytest.raises(UserError, match=r"TEXT\.MODEL: cannot load"):
        Detector.load(altered(C4, {"TEXT.MODEL": str(folder)}))(PICTURE, ["a new name"])
    assert asked == []


def test_a_text_encoders_config_is_held_to_its_weights(altered, tiny_bert, tiny_clip, tmp_path):
    bert, clip = (shutil.copytree(own, tmp_path / Path(own).name) for own in (tiny_bert, tiny_clip))
    with_json(bert / "config.json", vocab_size=10**9)
    with pytest.raises(UserError, match="far larger model"):
        Detector.load(altered(C4, {"TEXT.MODEL": str(bert)}))(PICTURE, ["a new name"])
    config = json.loads((clip / "open_clip_config.json").read_text())["model_cfg"]
    config["text_cfg"]["hf_model_name"] = str(tiny_bert)
    with_json(clip / "open_clip_config.json", model_cfg=config)
    with pytest.raises(UserError, match="names another repository"):
        Detector.load(altered(DEFAULT, {"TEXT.MODEL": str(clip)}))(PICTURE, ["a new name"])


@pytest.mark.parametrize(("name", "encoder"), [(C4, "tiny_bert"), (DEFAULT, "tiny_clip")])
def test_a_download_is_named_before_it_starts(
    altered, messages, request, monkeypatch, name, encoder
):
    folder, fetched = Path(request.getfixturevalue(encoder)), []

    def download(repository, file):
        assert messages == [f"Downloading someone/{encoder} from the Hugging Face Hub"]
        if not (folder / file).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        fetched.append(file)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    detector = Detector.load(altered(name, {"TEXT.MODEL": f"someone/{encoder}"}))
    assert not fetched  # its own classes need no encoder
    assert detector(PICTURE, ["a new name"]).size == (40, 40)
    assert {Path(file).suffix for file in fetched} == {".json", ".safetensors"}


def test_a_backbones_download_is_named_before_it_starts(messages, monkeypatch):
    cached = {"open_clip_model.safetensors": "the text encoder's file, of the same repository"}
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: cached.get(file))
    monkeypatch.setattr("timm.create_model", lambda *_, **__: list(messages))
    cfg = load_config("base/frozen_clip_r50.yaml")
    wanted = ["Downloading timm/resnet50_clip.openai from the Hugging Face Hub"]
    assert timm_model(cfg) == wanted
    cached["model.safetensors"] = "its own"
    assert timm_model(cfg) == wanted  # and no second time
