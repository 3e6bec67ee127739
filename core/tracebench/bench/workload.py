"""Generates seeded streams of requests, using only `Random.random`, whose sequence Python keeps stable."""

from collections.abc import Iterator
from itertools import islice
from math import cos, exp, log, sin, sqrt, tau
from random import Random
from typing import NamedTuple

from tracebench.bench.scenario import MAX_TOKENS, BenchConfig
from tracebench.errors import BadInput

REGIMES = ("poisson", "burst")
_AT_ONCE = 8192
_MAX_SWITCHES = 1000


class Requests(NamedTuple):
    """A chunk of consecutive requests, stored by column."""

    arrivals: list[int]
    """In microseconds."""
    input_tokens: list[int]
    output_tokens: list[int]
    lines: bytes


def _poisson(config: BenchConfig, random: Random) -> Iterator[int]:
    draw, gap, now = random.random, 1e6 / config.base_rate_rps, 0.0
    while True:
        now -= gap * log(1 - draw())
        yield int(now)


def _burst(config: BenchConfig, random: Random) -> Iterator[int]:
    """A Markov-modulated Poisson process. Gaps are memoryless, so a gap that crosses a switch is redrawn."""
    draw, now, gap = random.random, 0.0, 1e6 / config.base_rate_rps
    states = ((gap, config.mean_quiet_seconds), (gap / config.burst_multiplier, config.mean_burst_seconds))
    if sum(stay * 1e6 / mean_gap for mean_gap, stay in states) * _MAX_SWITCHES < 1:
        raise BadInput(
            f"bursts would come and go over {_MAX_SWITCHES:,} times between requests: "
            "raise base_rate_rps, or mean_quiet_seconds and mean_burst_seconds"
        )
    while True:
        for mean_gap, stay in states:
            switch = now - stay * 1e6 * log(1 - draw())
            while (now := now - mean_gap * log(1 - draw())) < switch:
                yield int(now)
            now = switch


def _clamped(counts: list[int]) -> list[int]:
    return [count if 0 < count < MAX_TOKENS else min(max(count, 1), MAX_TOKENS) for count in counts]


def workload(config: BenchConfig, regime: str) -> Iterator[Requests]:
    if regime not in REGIMES:
        raise BadInput(f"'{regime}' is not a regime: use {' or '.join(REGIMES)}")
    timing, sizing = (Random(f"{config.seed}/{regime}/{part}") for part in ("arrivals", "tokens"))
    stream = islice((_poisson if regime == "poisson" else _burst)(config, timing), config.requests_per_regime)
    draw, sigma, window, done = sizing.random, config.token_sigma, round(config.batch_window_ms * 1000), 0
    input_median, output_median = config.median_input_tokens, config.median_output_tokens
    line = (
        f'{{"schema":"tracebench/request/v1","request_id":"{regime}-%09d","arrival_ms":%d.%03d,'
        f'"batch_id":"{regime}-%d","input_tokens":%d,"output_tokens":%d,"seed":%d}}\n'
    ).encode()
    while arrivals := list(islice(stream, _AT_ONCE)):
        # Box and Muller's pair of normal deviates, one for each count.
        polar = [(sigma * sqrt(-2 * log(1 - draw())), tau * draw()) for _ in arrivals]
        inputs = _clamped([round(input_median * exp(radius * cos(angle))) for radius, angle in polar])
        outputs = _clamped([round(output_median * exp(radius * sin(angle))) for radius, angle in polar])
        rows = zip(range(done, done + len(arrivals)), arrivals, inputs, outputs, strict=True)
        seed = config.seed % (1 << 31)
        lines = [line % (n, at // 1000, at % 1000, at // window, i, o, seed + n) for n, at, i, o in rows]
        done += len(arrivals)
        yield Requests(arrivals, inputs, outputs, b"".join(lines))
