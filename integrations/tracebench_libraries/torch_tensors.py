"""torch's tensors in a payload, and its random generator. This module is a `TensorLibrary`, and never imports torch."""

from collections.abc import Callable
from typing import Any

TAG, SEEDER = "tensor", "manual_seed"


def to_node(torch: Any, value: Any, buffer: Callable[[bytes], list[int]]) -> dict[str, Any] | None:
    if not isinstance(value, torch.Tensor):
        return None
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    packed = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    data = packed.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return {"$": TAG, "dtype": str(value.dtype)[6:], "shape": list(value.shape), "v": buffer(data)}


def from_node(torch: Any, node: dict[str, Any], data: bytes) -> Any:
    dtype = getattr(torch, node["dtype"])
    flat = torch.frombuffer(bytearray(data), dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
    return flat.reshape(node["shape"])


def random_state(torch: Any) -> bytes:
    return bytes(torch.get_rng_state().numpy())


def set_random_state(torch: Any, state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
