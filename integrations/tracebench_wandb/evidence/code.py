"""Find the source code that a run saved or named."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Evidence, State
from tracebench_wandb.evidence.artifacts import artifact_evidence
from tracebench_wandb.evidence.source import Artifact, RunMetadata

_LOG_CODE = 'run.log_code(".")'
_RANK = list(State).index


def code_evidence(run: RunMetadata, paths: Sequence[str], artifacts: Sequence[Artifact]) -> Evidence:
    """Return the strongest evidence of the code: a code artifact, a saved script or a commit."""
    return min(_candidates(run, paths, artifacts), key=lambda each: _RANK(each.state))


def _candidates(run: RunMetadata, paths: Sequence[str], artifacts: Sequence[Artifact]) -> Iterator[Evidence]:
    if code := next((each for each in reversed(artifacts) if each.type == "code" and not each.is_used), None):
        parts = [code.unavailable or Evidence(State.UNKNOWN, f"{code.source} could not be read")]
        if not code.unavailable:
            with suppress(TraceBenchError, FileNotFoundError):
                parts = list(artifact_evidence(code, code.files(), code.source))
        yield from sorted(parts, key=lambda each: _RANK(each.state))[-1:]  # The weakest part decides.
    if script := next((path for path in paths if path.startswith("code/")), None):
        yield Evidence(State.STORED, f"file {script}")
    if run.commit:
        unsure = "the run does not say whether its checkout had changes"
        changes = "its changes are in diff.patch" if "diff.patch" in paths else unsure
        source = f"commit {run.commit[:12]}, if your repository keeps it; {changes}"
        yield Evidence(State.PINNED, source, _LOG_CODE)
    yield Evidence(State.MISSING, "no commit or source file is logged", _LOG_CODE)
