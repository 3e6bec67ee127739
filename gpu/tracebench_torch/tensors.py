"""Hashes tensors, and records and restores their memory layout, which selects kernels and so changes results."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

_ALIGNMENT = 64
_WORDS_IN_ROW = 4093
"""A prime, so that the same change to every word of a row, such as of its sign, does not cancel out."""


class Layout(NamedTuple):
    """A tensor's strides and alignment in memory."""

    strides: tuple[int, ...]
    offset: int
    """The distance of its first byte from a 64-byte boundary."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.stride()), tensor.data_ptr() % _ALIGNMENT)


def laid_out(values: torch.Tensor, layout: Layout, device: torch.device) -> torch.Tensor:
    """Copy a tensor to `device`, with the recorded strides and alignment."""
    strides, offset = layout
    if not values.numel():
        return values.to(device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    if span < values.numel() or span > 4 * values.numel() + _ALIGNMENT:  # Broadcast, or a thin slice.
        return values.to(device, copy=True)
    width = values.element_size()
    memory = torch.empty(span + _ALIGNMENT // width, dtype=values.dtype, device=device)
    if offset % width and device.type == "cpu":  # Weights that are mapped from a file can start at any byte.
        shifted = memory.untyped_storage()[(offset - memory.data_ptr()) % _ALIGNMENT :]
        return memory.new_empty(0).set_(shifted, 0, values.shape, strides).copy_(values)
    start = (offset - memory.data_ptr()) % _ALIGNMENT // width
    return memory.as_strided(values.shape, strides, start).copy_(values)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor's bytes in memory order, so that a transposed weight is not copied."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        tensor = tensor.permute(order).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def device_sums(data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Checksum bytes on their GPU, as the row and column sums of 32-bit words.

    The sums overflow on purpose: to sum in a wider type, torch would first copy the words.
    """
    whole = data.numel() - data.numel() % (4 * _WORDS_IN_ROW)
    if whole:
        aligned = data[:whole].clone() if data.storage_offset() % 4 else data[:whole]
        words = aligned.view(torch.int32).view(-1, _WORDS_IN_ROW)
        yield from (words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1))
    yield data[whole:]


def fingerprint(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Hash every byte. Torch's version counters miss writes by fused optimizers, `.data` and NumPy."""
    hasher = xxhash.xxh3_128()
    gpu_sums: list[torch.Tensor] = []
    for name, tensor in tensors.items():
        hasher.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.stride()}".encode())
        if tensor.device.type == "cpu":
            # Through DLPack, since `.numpy()` would stop the storage from ever being resized.
            hasher.update(numpy.from_dlpack(_bytes(tensor)).data)
        else:
            gpu_sums += device_sums(_bytes(tensor))
    for device in dict.fromkeys(each.device for each in gpu_sums):
        sums = torch.cat([each for each in gpu_sums if each.device == device])
        hasher.update(numpy.from_dlpack(sums.cpu()).data)
    return hasher.digest()


def tensors_in(value: Any, path: str = "") -> Iterable[tuple[str, torch.Tensor]]:
    """Yield the path and value of each tensor in nested tuples, lists and mappings."""
    if isinstance(value, torch.Tensor):
        yield path or "output", value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}" if path else str(key))
