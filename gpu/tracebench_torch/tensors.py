"""A tensor's contents and its place in memory. Strides and alignment choose kernels, and so change results."""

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
        tensor = tensor.permute(
            sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        ).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def device_sums(data: torch.Tensor) -> Iterator[torch.Tensor]:
    """Row and column sums of the bytes as 32-bit words: a checksum that needs no copy off the GPU.

    The sums wrap around. For wider ones, torch would first copy the words to the wider type.
    """
    whole = data.numel() - data.numel() % (4 * _WORDS_IN_ROW)
    if whole:
        aligned = data[:whole].clone() if data.storage_offset() % 4 else data[:whole]
        words = aligned.view(torch.int32).view(-1, _WORDS_IN_ROW)
        yield from (words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1))
    yield data[whole:]


def fingerprint(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Hash every byte. Torch's version counters miss writes by fused optimizers, `.data` and NumPy."""
    hashed = xxhash.xxh3_128()
    elsewhere: list[torch.Tensor] = []
    for name, tensor in tensors.items():
        hashed.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.stride()}".encode())
        if tensor.device.type == "cpu":
            # Through DLPack, since `.numpy()` would stop the storage from ever being resized.
            hashed.update(numpy.from_dlpack(_bytes(tensor)).data)
        else:
            elsewhere += device_sums(_bytes(tensor))
    for device in dict.fromkeys(each.device for each in elsewhere):
        hashed.update(
            numpy.from_dlpack(torch.cat([each for each in elsewhere if each.device == device]).cpu()).data
        )
    return hashed.digest()


def tensors_in(value: Any, path: str = "") -> Iterable[tuple[str, torch.Tensor]]:
    """The tensors in a nest of tuples, lists and mappings, by their path."""
    if isinstance(value, torch.Tensor):
        yield path or "output", value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}" if path else str(key))
