"""The settings of the simulated benchmark. The defaults are those of the published demo."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from tracebench.bench.input_files import read_input
from tracebench.errors import BadInput, Damaged
from tracebench.evidence.record import Component
from tracebench.scoring.drift import Scenario
from tracebench.settings.config import SIZE_LIMIT
from tracebench.store import strict_json
from tracebench.store.strict_json import Document

CALIBRATION = "tracebench/public-trace-calibration/v1"
MAX_TOKENS = 32_768
_Days = Annotated[float, Field(ge=1e-6, le=1e6)]
_Seconds = Annotated[float, Field(ge=1e-3, le=1e9)]
_Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Cadences(Document):
    """The number of days between new versions of each artifact."""

    model_days: _Days = 90.0
    prompt_days: _Days = 7.0
    config_days: _Days = 30.0
    index_days: _Days = 1.0


class Sizes(Document):
    """The size in bytes of each artifact. These are only counted: no such files are written."""

    model: NonNegativeInt = 1_250_000_000
    prompt: NonNegativeInt = 16_384
    config: NonNegativeInt = 8_192
    index: NonNegativeInt = 250_000_000


class BenchConfig(Document):
    """The settings of one simulated benchmark: its workload, drift and artifact sizes."""

    format: Literal["tracebench/bench-config/v1"] = Field("tracebench/bench-config/v1", alias="schema")
    seed: int = 20260801
    requests_per_regime: Annotated[int, Field(ge=1, le=10**9)] = 96
    base_rate_rps: Annotated[float, Field(ge=1e-8, le=1e6)] = 0.2
    burst_multiplier: Annotated[float, Field(ge=1, le=1e6)] = 8.0
    mean_burst_seconds: _Seconds = 10.0
    mean_quiet_seconds: _Seconds = 80.0
    batch_window_ms: Annotated[float, Field(ge=1e-3, le=1e9)] = 100.0
    median_input_tokens: _Tokens = 1024
    median_output_tokens: _Tokens = 32
    token_sigma: Annotated[float, Field(ge=0, le=10)] = 1.0
    drift: Cadences = Cadences()
    snapshot_retention_days: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    artifact_bytes: Sizes = Sizes()

    def scenario(self, retention_days: float | None = None) -> Scenario:
        retention = self.snapshot_retention_days if retention_days is None else retention_days
        return Scenario(**dict(self.drift), retention_days=retention)

    def size_of(self, artifact: Component) -> int:
        return int(getattr(self.artifact_bytes, artifact))


def load_config(file: Path | None) -> BenchConfig:
    """Read a config file, or the output of `calibrate`. With no file, return the defaults."""
    if file is None:
        return BenchConfig()
    _, text = read_input(file, "config", SIZE_LIMIT)
    try:
        document = strict_json.loads(text, str(file))
        if isinstance(document, dict) and document.get("schema") == CALIBRATION:
            document = document.get("derived_demo_parameters")
        if not isinstance(document, dict):
            raise BadInput(f"the config {file} is not a JSON object")
        return strict_json.validate(BenchConfig, {"schema": BenchConfig().format, **document}, str(file))
    except Damaged as error:
        raise BadInput(str(error)) from None
