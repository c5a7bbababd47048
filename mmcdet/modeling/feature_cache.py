"""A disk cache of a frozen backbone's outputs, keyed by its weights and the input pixels."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from mmcdet.files import cache_root, replacing
from mmcdet.modeling.predictor import full_precision

Features = dict[str, torch.Tensor]  # name -> (B, C, H, W)


class FeatureCache(nn.Module):
    """Gives the same numbers on a hit and on a miss: one image at a time, rounded to float16.

    Only a training run turns the disk on, so a finished model keeps no trace of what it is shown.
    """

    def __init__(self, limit_gb: float, outputs: list[str]) -> None:
        super().__init__()
        self.outputs = outputs
        self.reads_disk = self.writes_disk = False
        self._limit_bytes = limit_gb * 2**30
        self._folder: Path | None = None
        self._used_bytes = 0

    @torch.no_grad()
    def forward(
        self, images: torch.Tensor, compute: Callable[[torch.Tensor], Features], network: nn.Module
    ) -> Features:
        if torch.jit.is_tracing():
            return {name: maps.half().float() for name, maps in compute(images).items()}
        with full_precision(images):
            stored = [self._features_of(image, compute, network) for image in images]
            return {
                name: torch.stack([maps[name].to(images.device) for maps in stored])
                .float()
                .permute(0, 3, 1, 2)
                for name in stored[0]
            }

    def _features_of(
        self, image: torch.Tensor, compute: Callable[[torch.Tensor], Features], network: nn.Module
    ) -> Features:
        """name -> (H, W, C) float16"""
        path = self._path_of(image, network) if self.reads_disk else None
        if path is not None and path.is_file():
            return safetensors.torch.load_file(path)
        computed = compute(image[None].contiguous(memory_format=torch.channels_last))
        maps = {name: x[0].permute(1, 2, 0).half().contiguous() for name, x in computed.items()}
        if path is not None and self.writes_disk and self._used_bytes < self._limit_bytes:
            with replacing(path) as scratch:
                safetensors.torch.save_file(maps, scratch)
            self._used_bytes += path.stat().st_size
        return maps

    def _path_of(self, image: torch.Tensor, network: nn.Module) -> Path:
        if self._folder is None:  # not sooner: a checkpoint may replace the weights after building
            identity = hashlib.sha256(repr((network, self.outputs)).encode())
            for tensor in network.state_dict().values():
                identity.update(tensor.cpu().contiguous().numpy().tobytes())
            self._folder = cache_root() / "features" / identity.hexdigest()[:32]
            self._used_bytes = sum(file.stat().st_size for file in self._folder.glob("*.features"))
        pixels = image.permute(1, 2, 0).contiguous().cpu().numpy()
        name = f"{hashlib.sha256(pixels.data).hexdigest()[:32]}-{image.shape[1]}.features"
        return self._folder / name


def cache_features_on_disk(model: nn.Module, write: bool = True) -> None:
    for module in model.modules():
        if isinstance(module, FeatureCache):
            module.reads_disk, module.writes_disk = True, write
