"""What suits a device: how values are sent to it, its 16-bit type, and its kind of algorithm."""

from typing import Any

import torch


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A list, array or tensor, on `device`. An ordinary copy would wait for a GPU's whole queue."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def autocast_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is the 16-bit type that the device computes in natively, or else float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return torch.bfloat16 if features.get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """With float32, this turns autocast off."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def needs_fixed_shapes(like: torch.Tensor) -> bool:
    """Whether to do more arithmetic, so that no shape depends on a value. A GPU would be waited
    for, and a compiled graph broken."""
    return not like.is_cpu or torch.compiler.is_compiling()
