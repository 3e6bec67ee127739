"""Records the log-probability of each chosen token, as the model gave it, before any penalty or temperature."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tracebench_torch.profiles import profile_of

_INITIAL_STEPS = 256
_current: ContextVar[tuple[Any, "Tap | None"]] = ContextVar("tracebench_tap", default=(None, None))


class Tap:
    """A logits processor that changes nothing. It holds one step's scores, never all of them.

    It keeps no new tensor from a step. Small ones would lie between the blocks that the growing cache has freed, and
    keep the allocator from joining them.
    """

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.error: Exception | None = None
        self._beams, self._ends = 1, torch.empty(0)
        self._scores: torch.Tensor | None = None
        self._parents: dict[tuple[int, ...], int] = {}
        self._chosen, self._steps = torch.empty(0), 0
        self._by_prefix: dict[tuple[int, ...], float] = {}
        self._start = 0
        self.profiles: torch.Tensor | None = None
        """The profile of each step, in a buffer with spare room. A beam search has none."""

    def begin(self, config: Any) -> None:
        self._beams = config.num_beams or 1
        ends = config.eos_token_id
        self._ends = torch.as_tensor([] if ends is None else ends, dtype=torch.long, device="cpu").flatten()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        try:
            if self._scores is None:
                self._start, self.shape, self.device = input_ids.shape[1], tuple(scores.shape), scores.device
                self._scores, self._chosen = (
                    torch.empty_like(scores),
                    scores.new_empty(_INITIAL_STEPS, len(scores)),
                )
            elif self._beams == 1:
                self._record_chosen(input_ids[:, -1:])
            if self._beams > 1:
                self._follow_beams(self._keys(input_ids, self._beams))
            else:
                self._record_profile(profile_of(scores))
            torch.log_softmax(scores, -1, out=self._scores)
        except Exception as error:
            self.error = error
        return scores

    def _record_chosen(self, tokens: torch.Tensor) -> None:
        assert self._scores is not None
        if self._steps == len(self._chosen):
            self._chosen = self._chosen.repeat(2, 1)
        self._chosen[self._steps] = self._scores.gather(1, tokens)[:, 0]
        self._steps += 1

    def _record_profile(self, profile: torch.Tensor) -> None:
        if self.profiles is None:
            self.profiles = profile.new_empty(_INITIAL_STEPS, *profile.shape)
        elif self._steps == len(self.profiles):
            self.profiles = self.profiles.repeat(2, 1, 1, 1)
        self.profiles[self._steps] = profile

    def _keys(self, rows: torch.Tensor, per_request: int) -> list[tuple[int, ...]]:
        return [(at // per_request, *row) for at, row in enumerate(rows[:, self._start :].tolist())]

    def _follow_beams(self, children: Sequence[tuple[int, ...]]) -> None:
        """Record each beam's latest log-probability.

        Beams are reordered at each step, so they are keyed by their tokens. A beam that ends is not seen
        again, so its end tokens are recorded in advance.
        """
        assert self._scores is not None
        parents, self._parents = self._parents, {key: row for row, key in enumerate(children)}
        ended = [(*parent, end) for parent in parents for end in self._ends.tolist()]
        keys = [key for key in (*children, *ended) if key[:-1] in parents and key[-1] < self.shape[1]]
        values = self._scores[[parents[key[:-1]] for key in keys], [key[-1] for key in keys]]
        self._by_prefix.update(zip(keys, values.tolist(), strict=True))

    def log_probabilities(self, sequences: torch.Tensor, requests: int) -> torch.Tensor | None:
        """Return each generated token's log-probability, or None if decoding was not token by token."""
        steps = sequences.shape[1] - self._start
        if self._scores is None or self.error:
            return None
        if self._beams == 1:
            if self._steps < steps:
                self._record_chosen(sequences[:, -1:].clamp(0, self.shape[1] - 1))
            chosen = self._chosen[: min(self._steps, steps)].T.float().cpu().contiguous()
            return chosen if chosen.shape == (len(sequences), steps) else None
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
