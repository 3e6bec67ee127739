"""Checks generated tokens in one teacher-forced pass: how far is each from the token this model would choose?"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch

from tracebench_torch.profiles import profile_of

_SCORES_AT_ONCE = 1 << 26
_TOP_LOGITS = 8


class RowCheck(NamedTuple):
    """The result of the one-pass check for one generated sequence."""

    shortfalls: torch.Tensor
    """For each token, how much higher its logit would have to be for the model to choose it."""
    log_probabilities: torch.Tensor
    """Each token's log-probability, up to the end of the sequence."""
    profiles: torch.Tensor
    top_logits: torch.Tensor
    """Each step's largest logits, in order."""
    ends_correctly: bool


class _Candidates(NamedTuple):
    """The scores and ids of the tokens that sampling could pick, by row and step.

    `chosen` is the recorded token's id.
    """

    top: torch.Tensor
    tokens: torch.Tensor
    score: torch.Tensor
    chosen: torch.Tensor


@dataclass
class Noise:
    """The recorded RNG state, from which the sampling noise is drawn again.

    `multinomial` takes the argmax of probability ÷ exponential noise, drawn for the whole batch at each step.
    """

    device: torch.device
    state: torch.Tensor

    def steps(self, rows: int, vocabulary: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator(self.device)
        generator.set_state(self.state)
        noise = torch.empty(rows, vocabulary, dtype=torch.float32, device=self.device)
        while True:
            yield noise.exponential_(generator=generator)


def checks_choices(settings: Mapping[str, Any]) -> bool:
    """Return whether each token's choice can be checked on its own.

    That is not so for beam search, or for filters that can drop the likeliest token.
    """
    may_drop_likeliest = settings.get("do_sample") and (
        (settings.get("typical_p") or 1) < 1 or settings.get("top_h")
    )
    return (settings.get("num_beams") or 1) == 1 and not may_drop_likeliest


def one_pass(
    model: Any,
    inputs: Mapping[str, Any],
    settings: Mapping[str, Any],
    tokens: torch.Tensor,
    noise: Noise | None,
) -> list[RowCheck]:
    """Check the recorded `tokens`, as `new_tokens` returns them, in one forward pass.

    It runs inside `generate`, which prepares the masks, positions and logits processors.
    """

    def decode(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **prepared: Any,
    ) -> Any:
        forced = tokens.to(input_ids.device)
        sequences = forced if model.config.is_encoder_decoder else torch.cat([input_ids, forced], 1)
        start = input_ids.shape[1]
        steps = sequences.shape[1] - start
        stops = torch.stack(
            [stopping_criteria(sequences[:, : start + step + 1], None) for step in range(steps)], 1
        )
        lengths = torch.where(stops.any(1), stops.int().argmax(1) + 1, steps)
        pad = generation_config._pad_token_tensor
        is_after = torch.arange(steps, device=sequences.device) >= lengths[:, None]
        is_valid = ~is_after if pad is None else ~is_after | (sequences[:, start:] == pad)
        ends_correctly = stops.any(1) & is_valid.all(1) & (sequences[:, :start] == input_ids).all(1)
        penalties = [
            each for each in logits_processor if not type(each).__name__.endswith(("Warper", "Normalization"))
        ]
        filters = [each for each in logits_processor if type(each).__name__.endswith("Warper")]
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        # Penalties look at the whole batch, so with them it cannot be split.
        rows_at_once = len(sequences) if penalties else max(1, _SCORES_AT_ONCE // (steps * vocabulary))
        is_sampled, candidates = generation_config.do_sample, []
        summaries: list[tuple[torch.Tensor, ...]] = []
        shortfalls: list[torch.Tensor] = []
        width = (generation_config.top_k or sys.maxsize) + 1
        for first in range(0, len(sequences), rows_at_once):
            rows = slice(first, first + rows_at_once)
            logits, chosen = _logits(model, sequences, start, prepared, rows), sequences[rows, start:, None]
            summaries += map(_summarise_logits, logits, chosen)
            for step, penalty in product(range(steps), penalties):
                logits[:, step] = penalty(sequences[:, : start + step], logits[:, step])
            score, vocabulary_here = logits.gather(-1, chosen), logits.shape[-1]
            if not is_sampled:
                shortfalls += (logits.amax(-1) - score[..., 0]).unbind()
                continue
            candidates.append(_Candidates(*_top(logits, width), score, chosen))
            del logits
            # Noise is always drawn for the whole batch, so collect rows and draw it for many at once.
            waiting = sum(len(each.score) for each in candidates)
            end = min(first + rows_at_once, len(sequences))
            if end == len(sequences) or waiting * steps * min(width, vocabulary) > _SCORES_AT_ONCE // 4:
                draws = noise.steps(len(sequences), vocabulary_here) if noise else None
                drawn = (each[end - waiting : end] for each in draws) if draws else None
                joined = candidates[0]
                if len(candidates) > 1:
                    joined = _Candidates(*map(torch.cat, zip(*candidates, strict=True)))
                shortfalls += _sampled_shortfalls(
                    joined, filters, generation_config.temperature or 1.0, drawn, width <= vocabulary_here
                ).unbind()
                candidates = []
        for row_shortfalls, row, length, is_correct in zip(
            shortfalls, summaries, lengths.tolist(), ends_correctly.tolist(), strict=True
        ):
            parts = (each[:length].cpu() for each in (row_shortfalls.nan_to_num(torch.inf), *row))
            checks.append(RowCheck._make([*parts, is_correct]))
        return sequences

    checks: list[RowCheck] = []
    if (settings.get("num_beams") or 1) > 1:
        no_beams = {"num_beams": 1, "do_sample": True, "length_penalty": 1.0, "early_stopping": False}
        settings = {**settings, **no_beams}
    model.generate(**inputs, **{**settings, "use_cache": False}, custom_generate=decode)
    return checks


def _summarise_logits(logits: torch.Tensor, chosen: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return one sequence's log-probabilities, profiles and top logits."""
    top_logits = logits.topk(min(_TOP_LOGITS, logits.shape[-1])).values
    return logits.log_softmax(-1).gather(-1, chosen)[:, 0], profile_of(logits), top_logits


def _logits(
    model: Any, sequences: torch.Tensor, start: int, prepared: Mapping[str, Any], rows: slice
) -> torch.Tensor:
    steps = sequences.shape[1] - start
    arguments = {
        name: value
        for name, value in prepared.items()
        if value is not None and name not in ("cache", "logits_to_keep")
    }
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    arguments[f"{prefix}input_ids"] = sequences[:, :-1]
    if (mask := arguments.get(f"{prefix}attention_mask")) is not None:
        arguments[f"{prefix}attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), steps - 1)], 1)
    if (types := arguments.get("token_type_ids")) is not None:
        arguments["token_type_ids"] = torch.cat([types, types[:, -1:].expand(-1, steps - 1)], 1)
    if (positions := arguments.get("position_ids")) is not None:
        arguments["position_ids"] = torch.cat(
            [positions, positions[:, -1:] + torch.arange(1, steps, device=sequences.device)], 1
        )
    elif mask is not None and not prefix:  # transformers 4 derives them later, at each step.
        arguments["position_ids"] = (arguments["attention_mask"].long().cumsum(-1) - 1).clamp(min=0)
    if encoded := arguments.get("encoder_outputs"):
        arguments["encoder_outputs"] = type(encoded)(last_hidden_state=encoded.last_hidden_state[rows])
    accepted = inspect.signature(model.forward).parameters
    arguments = {
        name: value[rows] if isinstance(value, torch.Tensor) and len(value) == len(sequences) else value
        for name, value in {**arguments, "logits_to_keep": steps}.items()
        if name in accepted
    }
    logits: torch.Tensor = model(**arguments).logits[:, -steps:].float()
    return logits


def _top(logits: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    if width < logits.shape[-1]:
        return logits.topk(width, sorted=False)
    return logits, torch.arange(logits.shape[-1], device=logits.device).expand(logits.shape)


def _sampled_shortfalls(
    candidates: _Candidates,
    filters: list[Any],
    temperature: float,
    noise: Iterator[torch.Tensor] | None,
    has_top_k: bool,
) -> torch.Tensor:
    """Compute the shortfalls of sampled tokens.

    Cut-offs such as top-k are soft, since rounding may have moved a token across one in either direction.
    """
    shortfalls = []
    for top, tokens, score, chosen in zip(*(each.unbind(1) for each in candidates), strict=True):
        filtered = top
        for each in filters:
            filtered = each(None, filtered)
        is_kept = filtered > -torch.inf
        shortfall = top.masked_fill(~is_kept, torch.inf).amin(1) - score[:, 0]
        if noise is not None:
            drawn = next(noise).to(top.device)
            lead = top - score - temperature * (drawn.gather(1, tokens).log() - drawn.gather(1, chosen).log())
            cut = top.masked_fill(is_kept, -torch.inf).amax(1, keepdim=True)
            if has_top_k:  # Top-k keeps ties, common in bfloat16, so it may have dropped no candidate.
                cut = cut.maximum(top.amin(1, keepdim=True))
            shortfall = shortfall.maximum(lead.minimum(top - cut).masked_fill(~is_kept, 0).amax(1))
        shortfalls.append(shortfall.clamp(min=0))
    return torch.stack(shortfalls, 1)
