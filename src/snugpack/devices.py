"""Copies to the device that do not wait for it."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device, *, pin: bool = False) -> Tensor:
    """``pin`` lets a large copy overlap the device's work."""
    tensor, cuda = torch.as_tensor(values, device="cpu"), device.type == "cuda"
    return (tensor.pin_memory() if pin and cuda else tensor).to(device, non_blocking=cuda)
