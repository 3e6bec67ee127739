"""Two control experiments for a replay on another runtime.

Jitter measures how far rounding moves a batch's outputs. A decoy measures how far a changed request moves them.
"""

import random
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tracebench.adapter.custom_calls import RecordedDecision

DECOYS = (0.1, 0.4)
"""How far into the prompt each decoy changes a token."""
_SHRINKS_BY = 0.2
_DRAWS = 65_521  # A prime, so that no two rows of an output get the same draws.


@contextmanager
def jittered(model: torch.nn.Module, roundoff: float, seed: int) -> Iterator[None]:
    """Imitate different rounding: change each output of each module by a relative error of up to `roundoff`.

    This needs no second copy of the weights, and leaves torch's RNG untouched.
    """
    generator, offsets = torch.Generator().manual_seed(seed), random.Random(seed)
    errors = torch.empty(_DRAWS, dtype=torch.float32, device="cpu")
    errors.uniform_(-roundoff, roundoff, generator=generator)

    def jitter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(jitter, value))
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.is_nested:
            return value
        # Drawing afresh for each number would take longer than the pass itself.
        start, count = offsets.randrange(_DRAWS), value.numel()
        shares = errors.roll(start)[:count].to(value.device).repeat(count // _DRAWS + 1)[:count]
        result = torch.addcmul(value, value, shares.view(value.shape))
        limits = torch.finfo(value.dtype)
        return result.clamp_(limits.min, limits.max).to(value.dtype)  # A mask holds the lowest finite number.

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda _module, _args, output: jitter(output)))
        yield


def decoy(member: RecordedDecision, share: float, special: Collection[int]) -> RecordedDecision:
    """Copy a decision, changing one token of its request, or else shrinking each number by up to a fifth.

    `special` has the ids of tokens that mark the prompt's structure, which are left alone.
    """
    tensors = [name for name, value in member.request.items() if isinstance(value, torch.Tensor)]
    if not tensors:
        return member
    name = "input_ids" if "input_ids" in tensors else tensors[0]
    values = member.request[name].flatten().clone()
    if values.dtype in (torch.int32, torch.int64):
        is_word = ~torch.isin(values, torch.tensor(list(special), dtype=values.dtype))
        if (mask := member.request.get("attention_mask")) is not None and mask.numel() == len(values):
            is_word &= mask.flatten().bool()
        words = is_word.nonzero()[:, 0]
        at = words[int(len(words) * share) :][:1]
        values[at] = (values[at] - 1).abs()
    else:
        generator = torch.Generator().manual_seed(round(share * 100))
        values = (values * (1 - _SHRINKS_BY * torch.rand(len(values), generator=generator))).to(values.dtype)
    return member._replace(request={**member.request, name: values.view(member.request[name].shape)})
