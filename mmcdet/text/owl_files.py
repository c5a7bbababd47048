"""The files of an OWL-ViT or OWLv2 on the Hugging Face Hub, or in a folder, read as data."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from mmcdet.utils.files import read_json
from mmcdet.utils.hub import model_folder

VERSIONS = ("owlvit", "owlv2")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_FILES = ("vocab.json", "tokenizer.json")
OPTIONAL_FILES = ("merges.txt", "preprocessor_config.json")


@dataclass(frozen=True)
class OwlFiles:
    folder: Path
    version: str

    @classmethod
    def of(cls, model: str) -> "OwlFiles":
        """The config comes first, so that no other kind of model is downloaded."""
        version = read_json(model_folder(model, [["config.json"]]) / "config.json")["model_type"]
        if version not in VERSIONS:
            raise ValueError(f"it is a {version}, not an OWL-ViT or OWLv2")
        needed = [["config.json"], TOKENIZER_FILES, WEIGHT_FILES]
        return cls(model_folder(model, needed, OPTIONAL_FILES), version)

    @cached_property
    def config(self) -> Any:
        """With the defaults that the file leaves out."""
        from transformers import Owlv2Config, OwlViTConfig

        kind = Owlv2Config if self.version == "owlv2" else OwlViTConfig
        return kind.from_json_file(self.folder / "config.json")

    @property
    def weight_file(self) -> Path:
        paths = [self.folder / name for name in WEIGHT_FILES]
        return next(filter(Path.exists, paths), paths[0])

    def weights(self, new_starts: dict[str, str]) -> dict[str, torch.Tensor]:
        """Those whose keys have one of these starts, renamed. The file is mapped, not read."""
        if self.weight_file.suffix == ".safetensors":
            stored = safetensors.torch.load_file(self.weight_file)
        else:
            stored = torch.load(self.weight_file, "cpu", weights_only=True, mmap=True)
        weights = {}
        for key, value in stored.items():
            key = key.removeprefix(f"{self.version}.")
            start = next(filter(key.startswith, new_starts), None)
            if start and not key.endswith("position_ids"):
                weights[new_starts[start] + key.removeprefix(start)] = value.float()
        return weights
