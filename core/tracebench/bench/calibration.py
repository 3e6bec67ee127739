"""Derive the benchmark's arrival rates and token counts from public request traces."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import floor, fsum, log, log2, sqrt
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from tracebench.bench.scenario import CALIBRATION, MAX_TOKENS, BenchConfig
from tracebench.bench.traces import Columns, DateOrder, Trace, read_trace

_BIN_SECONDS = 10
_AZURE = Columns("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_AZURE_URL = (
    "https://raw.githubusercontent.com/Azure/AzurePublicDataset/790921015d50dd6aae7f7e47f39ba0e235ad6b08/data"
)
Fields = dict[str, Any]


class Source(NamedTuple):
    """A public request trace: its name, its columns and where it is published."""

    name: str
    columns: Columns
    in_seconds: bool
    sha256: str
    """The digest of the public file. The output cites the URL only for a file with this digest."""
    folder_url: str


SOURCES = {
    "burstgpt": Source(
        "BurstGPT_1",
        Columns("Timestamp", "Request tokens", "Response tokens"),
        True,
        "46fc9480ef0b748ecb2b51d512ff08c196b031782cbe6f78e28044d768e86d5a",
        "https://raw.githubusercontent.com/HPMLL/BurstGPT/8345c824bf744e21692186af2835521ba75e5f6d/data",
    ),
    "azure_code": Source(
        "AzureLLMInferenceTrace_code",
        _AZURE,
        False,
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
        _AZURE_URL,
    ),
    "azure_conversation": Source(
        "AzureLLMInferenceTrace_conv",
        _AZURE,
        False,
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
        _AZURE_URL,
    ),
}


def nearest_rank(counts: Mapping[int, int], percentile: int) -> int | None:
    """Return a percentile of a histogram, by the nearest-rank method."""
    values = sorted(counts)
    rank = -(-percentile * sum(counts.values()) // 100)
    running = zip(values, accumulate(counts[value] for value in values), strict=True)
    return next((value for value, cumulative in running if cumulative >= max(rank, 1)), None)


def _token_statistics(counts: Counter[int]) -> Fields:
    positive = {value: count for value, count in counts.items() if value}
    total = sum(positive.values())
    mean = fsum(count * log(value) for value, count in positive.items()) / total
    variance = fsum(count * (log(value) - mean) ** 2 for value, count in positive.items()) / total
    return {
        **{f"p{each}": nearest_rank(counts, each) for each in (50, 75, 90, 95)},
        "positive_log_sigma": round(sqrt(variance), 6),
        "positive_p50": nearest_rank(positive, 50),
        "zero_count": counts[0],
    }


def _bins(trace: Trace) -> Counter[int]:
    """Count the requests in each time bin. Empty bins are left out, so a long gap costs no memory."""
    return Counter((time - trace.times[0]) // (_BIN_SECONDS * 10**6) for time in trace.times)


def describe(source: Source, trace: Trace) -> Fields:
    rows, seconds, bins = len(trace.times), (trace.times[-1] - trace.times[0]) / 1e6, _bins(trace)
    counts, total = Counter(bins.values()), max(bins) + 1
    counts[0] = total - len(bins)
    return {
        "name": source.name,
        "sha256": trace.sha256,
        "url": f"{source.folder_url}/{source.name}.csv" if trace.sha256 == source.sha256 else None,
        "rows": rows,
        "duration_s": round(seconds, 6),
        "mean_rps": round(rows / seconds, 6),
        "input_tokens": _token_statistics(trace.inputs),
        "output_tokens": _token_statistics(trace.outputs),
        "ten_second_bins": {
            "bins": total,
            "max_count": max(bins.values()),
            "mean_count": round(rows / total, 6),
            **{f"p{each}_count": nearest_rank(counts, each) for each in (50, 95, 99)},
            "width_s": _BIN_SECONDS,
        },
    }


def burst_state(trace: Trace, description: Fields) -> Fields:
    """Measure how long a trace's bursts and quiet spells last, and how high its bursts are."""
    summary = description["ten_second_bins"]
    threshold = max(summary["p95_count"], 1)  # In a sparse trace, an empty bin is still no burst.
    high = {number for number, count in _bins(trace).items() if count >= threshold}
    starts = {number for number in high if number - 1 not in high}
    edges = sorted({0, summary["bins"], *starts, *(number + 1 for number in high if number + 1 not in high)})
    runs: dict[bool, Counter[int]] = {True: Counter(), False: Counter()}
    for start, end in pairwise(edges):
        runs[start in high][(end - start) * _BIN_SECONDS] += 1
    state = {
        "definition": f"A ten-second bin of {description['name']} is high from its p95 count up.",
        "threshold_count": threshold,
    }
    for name, lengths in (("high", runs[True]), ("quiet", runs[False])):
        state |= {f"{name}_p{each}_s": nearest_rank(lengths, each) for each in (50, 75)}
        state[f"{name}_runs"] = lengths.total()
    mean = description["rows"] / summary["bins"]
    return state | {
        f"p{each}_to_mean_rate_ratio": round(summary[f"p{each}_count"] / mean, 6) for each in (95, 99)
    }


def derive(sources: Sequence[Fields], state: Fields) -> Fields:
    """Derive the benchmark's parameters: arrivals from the first source, and token counts from all."""

    def power_of_two(side: str) -> int:
        return int(min(2 ** round(fmean(log2(each[side]["positive_p50"]) for each in sources)), MAX_TOKENS))

    sigma = fmean(
        median(each[side]["positive_log_sigma"] for each in sources)
        for side in ("input_tokens", "output_tokens")
    )
    ratio = sqrt(state["p95_to_mean_rate_ratio"] * state["p99_to_mean_rate_ratio"])
    return {
        "base_rate_rps": max(0.1, floor(round(sources[0]["mean_rps"] * 10, 6)) / 10),
        "burst_multiplier": float(max(1, round(ratio))),
        "mean_burst_seconds": float(state["high_p50_s"]),
        "mean_quiet_seconds": float(state["quiet_p75_s"] or BenchConfig().mean_quiet_seconds),
        "median_input_tokens": power_of_two("input_tokens"),
        "median_output_tokens": power_of_two("output_tokens"),
        "token_sigma": round(sigma * 4) / 4,
    }


def calibrate(files: Mapping[str, Path], order: DateOrder | None) -> Fields:
    """Build the calibration document. `files` maps keys of `SOURCES` to trace files."""
    sources, state = [], None
    for source, file in ((source, files[key]) for key, source in SOURCES.items() if key in files):
        trace = read_trace(file, source.columns, source.in_seconds, order)
        sources.append(describe(source, trace))
        state = state or burst_state(trace, sources[0])
    assert state
    first = sources[0]["name"]
    return {
        "schema": CALIBRATION,
        "sources": sources,
        "burst_state": state,
        "derived_demo_parameters": derive(sources, state),
        "derivation": {
            "base_rate_rps": f"The mean rate of {first}, cut to one decimal, and at least 0.1.",
            "burst_multiplier": "The geometric mean of its p95 and p99 bins over its mean bin, to a whole number.",
            "state_durations": "Its median high run, and its p75 quiet run.",
            "token_medians": "The geometric mean of the sources' positive medians, to a power of two.",
            "token_sigma": "The mean of the median input and median output sigma, to a quarter.",
        },
        "not_calibrated": ["artifact drift cadences", "artifact sizes", "batch window", "audit horizons"],
    }
