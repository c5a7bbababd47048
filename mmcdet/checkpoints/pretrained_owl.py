"""An OWL-ViT or OWLv2 from Hugging Face, as the content of one of our checkpoints."""

from pathlib import Path
from typing import Any

import torch

from mmcdet.text.owl_files import OwlFiles
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json

DEFAULT_THRESHOLD = 0.18  # docs/predicting.md says what it was fitted on
KEY_STARTS = {
    "vision_model.encoder.": "backbone.",
    "vision_model.": "backbone.",
    "layer_norm.": "backbone.layer_norm.",
    "class_head.": "heads.class_head.",
    "box_head.": "heads.box_head.",
}
CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def read_pretrained(weights: str | Path) -> tuple[dict[str, Any], Path]:
    """The content, less its format version, and the file that has the weights."""
    path = Path(weights)
    if path.is_dir() and not (path / "config.json").exists():
        raise UserError(
            f"{path} is a folder with no config.json. Give a run's model_final.pth, or the folder "
            "of an OWL-ViT or OWLv2."
        )
    name = str(path.absolute()) if path.is_dir() else path.as_posix()
    try:
        files = OwlFiles.of(name)
        settings, model = _settings(files, name), files.weights(KEY_STARTS)
        vectors = torch.zeros(0, len(model["heads.class_head.dense0.weight"]))
    except UserError:
        raise
    except Exception as error:  # the Hub's, safetensors' and the configs' share no other base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load {weights} as a detector: {cause}\nGive a checkpoint, or the Hugging Face "
            "name or folder of an OWL-ViT or OWLv2."
        ) from error
    saw: dict[str, Any] = {"datasets": [], "boxes_of": None, "test_names_in_concepts": None}
    return {
        "model": model,
        "config": settings,
        "vocabulary": {"names": [], "vectors": vectors},
        "text_encoder": {"fingerprint": None, "weights": None},
        "saw": saw | {"pretrained_detector": name},
        "threshold": DEFAULT_THRESHOLD,
    }, files.weight_file


def _settings(files: OwlFiles, name: str) -> dict[str, Any]:
    vision, processor = files.config.vision_config, files.folder / "preprocessor_config.json"
    colours = CLIP_COLOURS | (read_json(processor) if processor.exists() else {})
    return {
        "MODEL.META_ARCHITECTURE": "Owl",
        "MODEL.METHOD": "OwlTuning",
        "MODEL.PIXEL_MEAN": [255 * value for value in colours["image_mean"]],
        "MODEL.PIXEL_STD": [255 * value for value in colours["image_std"]],
        "MODEL.OWL.WIDTH": vision.hidden_size,
        "MODEL.OWL.FEEDFORWARD": vision.intermediate_size,
        "MODEL.OWL.LAYERS": vision.num_hidden_layers,
        "MODEL.OWL.HEADS": vision.num_attention_heads,
        "MODEL.OWL.SIDE": vision.image_size,
        "MODEL.OWL.PATCH": vision.patch_size,
        "MODEL.OWL.ACTIVATION": vision.hidden_act,
        "MODEL.OWL.NORM_EPS": vision.layer_norm_eps,
        "INPUT.FORMAT": "RGB",
        "INPUT.SQUARE.SIDE": vision.image_size,
        "INPUT.SQUARE.PAD": files.version == "owlv2",
        "INPUT.PAD_MULTIPLE_TRAIN": 1,
        "TEXT.ENCODER": "owl",
        "TEXT.MODEL": name,
        "TEXT.PROMPTS": ["a photo of a {}"],
        "TEST.DTYPE": "auto",
    }
