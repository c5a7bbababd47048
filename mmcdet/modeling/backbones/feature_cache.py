"""A disk cache of a frozen backbone's outputs, keyed by its weights and the input pixels."""

import contextlib
import hashlib
import logging
import zlib
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.modeling.classifier import full_precision
from mmcdet.modeling.ops.padding import picture_sides
from mmcdet.utils.devices import autocast, autocast_dtype
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import cache_root, replacing

logger = logging.getLogger(__name__)

Features = dict[str, torch.Tensor]  # name -> (B, C, H, W)
Compute = Callable[[torch.Tensor], Features]

CHECKSUM_BYTES = 4  # after a safetensors file's own


class FeatureCache(nn.Module):
    """Gives the same numbers on a hit and on a miss: one image at a time, rounded as stored.

    Only a training run on a CPU turns the disk on, so a finished model keeps no trace of what it is
    shown. A GPU computes a batch's features sooner than it could read them.
    """

    def __init__(
        self, limit_gb: float, outputs: list[str], dtype: str, stored: torch.dtype = torch.float16
    ) -> None:
        super().__init__()
        self.stored = stored
        self.outputs = outputs
        self.dtype = autocast_dtype(dtype, torch.device("cpu"))  # in training as in prediction
        self.reads_disk = self.writes_disk = False
        self._limit_bytes = limit_gb * 2**30
        self._folder: Path | None = None
        self._used_bytes = 0

    @torch.no_grad()
    def forward(
        self, images: torch.Tensor, compute: Compute, network: nn.Module, cell: int = 0
    ) -> Features:
        """A network that padding does not reach gives its maps' stride as `cell`. Its pictures are
        then cut out of the canvas, which is less work, and one entry serves every canvas."""
        if not images.is_cpu:
            return compute(images)
        if torch.jit.is_tracing():
            return {name: x.to(self.stored).float() for name, x in compute(images).items()}
        return self._one_by_one(images, compute, network, cell)

    @torch.compiler.disable
    def _one_by_one(
        self, images: torch.Tensor, compute: Compute, network: nn.Module, cell: int
    ) -> Features:
        def maps_of(image: torch.Tensor) -> Features:
            if not cell:
                return self._features_of(image, compute, network)
            rows, columns = map(int, picture_sides(image[None], cell))
            maps = self._features_of(image[:, : rows * cell, : columns * cell], compute, network)
            padding = 0, 0, 0, image.shape[2] // cell - columns, 0, image.shape[1] // cell - rows
            return {name: F.pad(own, padding) for name, own in maps.items()}

        with autocast(images.device, self.dtype):
            stored = list(map(maps_of, images))
        with full_precision(images):
            stacked = {name: torch.stack([maps[name] for maps in stored]) for name in self.outputs}
        return {name: maps.float().permute(0, 3, 1, 2) for name, maps in stacked.items()}

    def _features_of(self, image: torch.Tensor, compute: Compute, network: nn.Module) -> Features:
        """name -> (H, W, C)"""
        path = self._path_of(image, network) if self.reads_disk else None
        if path is not None and (stored := _read(path)):
            return stored
        computed = compute(image[None].contiguous(memory_format=torch.channels_last))
        maps = {
            name: x[0].permute(1, 2, 0).to(self.stored).contiguous() for name, x in computed.items()
        }
        if path is not None and self.writes_disk:
            self._write(path, maps)
        return maps

    def _write(self, path: Path, maps: Features) -> None:
        if self._used_bytes >= self._limit_bytes:
            logger.warning(
                "%s is full, so the run is slower. Delete it, or raise MODEL.BACKBONE.CACHE_GB.",
                path.parent,
            )
            self.writes_disk = False
            return
        content = safetensors.torch.save(maps)
        try:
            with replacing(path) as scratch:
                scratch.write_bytes(content + _checksum(content))
        except (OSError, UserError) as error:
            logger.warning("No more features are cached, so the run will be slower: %s", error)
            self.writes_disk = False
        self._used_bytes += len(content)

    def _path_of(self, image: torch.Tensor, network: nn.Module) -> Path:
        if self._folder is None:  # not sooner: a checkpoint may replace the weights after building
            identity = hashlib.sha256(repr((network, self.outputs, self.dtype)).encode())
            for tensor in network.state_dict().values():
                identity.update(tensor.cpu().contiguous().numpy().tobytes())
            self._folder = cache_root() / "features" / identity.hexdigest()[:32]
            self._used_bytes = sum(file.stat().st_size for file in self._folder.glob("*.features"))
        pixels = hashlib.sha256(image.permute(1, 2, 0).contiguous().numpy().data).hexdigest()[:32]
        return self._folder / f"{pixels}-{image.shape[1]}.features"


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)


def _read(path: Path) -> Features | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
        if content and checksum == _checksum(content):
            return safetensors.torch.load(content)
    return None


def cache_features_on_disk(model: nn.Module, write: bool = True) -> None:
    for module in model.modules():
        if isinstance(module, FeatureCache):
            module.reads_disk, module.writes_disk = True, write
