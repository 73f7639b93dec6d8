"""Copies between the host and a device, with as few waits as can be; and the choice of SDPA's kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device, *, pin: bool = False) -> Tensor:
    """``pin`` lets a large copy overlap the device's work."""
    tensor, cuda = torch.as_tensor(values, device="cpu"), device.type == "cuda"
    return (tensor.pin_memory() if pin and cuda else tensor).to(device, non_blocking=cuda)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors of any shapes on the CPU. Each copy waits for the device, so those of integers go as one."""
    together = [one for one in tensors if not one.is_cpu and not one.is_floating_point()]
    if len({one.device for one in together}) != 1:
        return [one.cpu() for one in tensors]
    parts = torch.cat([one.reshape(-1).long() for one in together]).cpu().split([one.numel() for one in together])
    copies = {id(one): part.view(one.shape).to(one.dtype) for one, part in zip(together, parts, strict=True)}
    return [copies[id(one)] if id(one) in copies else one.cpu() for one in tensors]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On Hopper and Blackwell SDPA prefers cuDNN, which takes about a second to plan each new shape.

    Passes seldom repeat one. A caller who has left SDPA no other kernel keeps it.
    """
    backends = torch.backends.cuda
    switches = backends.cudnn_sdp_enabled() and backends.math_sdp_enabled()
    if switches:
        backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if switches:
            backends.enable_cudnn_sdp(True)
