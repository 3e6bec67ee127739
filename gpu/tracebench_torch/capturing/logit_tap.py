"""Notes the log-probability of each chosen token, as the model gave it, before any penalty or temperature."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tracebench_torch.profiles import profile_of

_current: ContextVar[tuple[Any, "Tap | None"]] = ContextVar("tracebench_tap", default=(None, None))


class Tap:
    """A logits processor that changes nothing. It holds one step's scores, never all of them."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.error: Exception | None = None
        self._beams, self._ends = 1, torch.empty(0)
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None
        self._chosen: list[torch.Tensor] = []
        self._by_prefix: dict[tuple[int, ...], float] = {}
        self._start = 0
        self.profiles: list[torch.Tensor] = []

    def begin(self, config: Any) -> None:
        self._beams = config.num_beams or 1
        ends = config.eos_token_id
        self._ends = torch.as_tensor([] if ends is None else ends, dtype=torch.long, device="cpu").flatten()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        try:
            if self._beams == 1:
                self.profiles.append(profile_of(scores))
            if self._last is None:
                self._start, self.shape, self.device = input_ids.shape[1], tuple(scores.shape), scores.device
            elif self._beams == 1:
                self._chosen.append(self._last[1].gather(1, input_ids[:, -1:]))
            else:
                self._follow_beams(self._keys(input_ids, self._beams))
            # Reuse the last step's buffer: mapping new pages cost more than the arithmetic.
            reused = self._last[1] if self._last else torch.empty_like(scores)
            self._last = (
                input_ids.clone() if self._beams > 1 else input_ids,
                torch.log_softmax(scores, -1, out=reused),
            )
        except Exception as error:
            self.error = error
        return scores

    def _keys(self, rows: torch.Tensor, per_request: int) -> list[tuple[int, ...]]:
        return [(at // per_request, *row) for at, row in enumerate(rows[:, self._start :].tolist())]

    def _follow_beams(self, children: Sequence[tuple[int, ...]]) -> None:
        """Record each beam's latest log-probability.

        Beams are reordered at each step, so they are keyed by their tokens. A beam that ends is not seen
        again, so its end tokens are recorded in advance.
        """
        assert self._last
        parents = {key: row for row, key in enumerate(self._keys(self._last[0], self._beams))}
        ended = [(*parent, end) for parent in parents for end in self._ends.tolist()]
        keys = [key for key in (*children, *ended) if key[:-1] in parents and key[-1] < self.shape[1]]
        values = self._last[1][[parents[key[:-1]] for key in keys], [key[-1] for key in keys]]
        self._by_prefix.update(zip(keys, values.tolist(), strict=True))

    def log_probabilities(self, sequences: torch.Tensor, requests: int) -> torch.Tensor | None:
        """Return each generated token's log-probability, or None if decoding was not token by token."""
        steps = sequences.shape[1] - self._start
        if self._last is None or self.error:
            return None
        if self._beams == 1:
            if len(self._chosen) < steps:
                self._chosen.append(self._last[1].gather(1, sequences[:, -1:].clamp(0, self.shape[1] - 1)))
            found = torch.cat(self._chosen[:steps], 1).float().cpu()
            return found if found.shape == (len(sequences), steps) else None
        keys = self._keys(sequences, len(sequences) // requests)
        self._follow_beams(keys)
        rows = [[self._by_prefix.get(key[: step + 2], torch.nan) for step in range(steps)] for key in keys]
        return torch.tensor(rows, dtype=torch.float32, device="cpu")


@contextmanager
def tapping(model: Any) -> Iterator[Tap]:
    token = _current.set((model, tap := Tap()))
    try:
        yield tap
    finally:
        _current.reset(token)


def with_tap(model: Any, processors: Any, config: Any) -> Any:
    """Put the tap first among a call's processors. One that is passed to `generate` would run after the penalties."""
    tapped, tap = _current.get()
    if tap and tapped is model and config is not None and not config.prompt_lookup_num_tokens:
        tap.begin(config)
        if tap not in processors:  # `capture()` and autologging may both be on.
            processors.insert(0, tap)
    return processors
