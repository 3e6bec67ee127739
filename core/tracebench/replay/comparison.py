"""Runs another model on a run's sealed requests, and finds the decisions that it would change. It makes no verdict."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format import payloads
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import Reason
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.errors import BadInput
from tracebench.evidence.record import Component
from tracebench.process.plugins import plugins
from tracebench.replay import step_replay
from tracebench.replay.batches import Replay, RunBatch
from tracebench.replay.interface import (
    APPLICATION,
    OTHER_MODEL,
    ArtifactFolders,
    Batch,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    load_replayer,
)
from tracebench.replay.predictions import THREADS_TOLERANCE, PredictionReplayer, is_close
from tracebench.source.model_code import CODE_INDEX
from tracebench.store import blobs, versions
from tracebench.trackers.interface import AccessOptions

_NO_CALL = "no model call on rows was recorded for the decision, so there is no input for the other model"
_UNPAIRED = "the model's answers cannot be paired with the rows that it was given"
_IN_PART = (
    "some decisions ran without the rest of their batch, which matters if a model's rows affect each other"
)
_SEALED_CODE = "the model ran with the job's modules from the capsule, not with those in your checkout"
_OTHER_KIND = "some answers have a different type from the recorded ones, such as a score in place of a label"


class Change(NamedTuple):
    """A decision that the other model answers differently. Both answers are plain JSON."""

    decision: str
    recorded: Any
    new: Any


class Skipped(NamedTuple):
    """Why decisions could not be compared."""

    code: Reason
    reason: str


@dataclass
class Comparison:
    """How another model would answer a run's decisions. Each decision is changed, unchanged or skipped."""

    changes: list[Change] = field(default_factory=list)
    unchanged: int = 0
    undetermined: dict[str, Mapping[str, Any] | None] = field(default_factory=dict)
    """The skipped decisions whose new code path needs a step that was never recorded, with that step."""
    skipped: Counter[Skipped] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    has_unsealed: bool = False
    """Whether a recording is still open, so that the run may have more decisions."""

    @property
    def decisions(self) -> int:
        return len(self.changes) + self.unchanged + self.skipped.total()

    @property
    def is_whole(self) -> bool:
        """Whether at least one decision was compared, and only erased ones were skipped."""
        is_rest_erased = all(each.code is Reason.ERASED for each in self.skipped)
        return is_rest_erased and not self.has_unsealed and self.decisions > self.skipped.total()

    def add(self, decision: str, result: Result) -> None:
        if result.outcome == "exact":
            self.unchanged += 1
        elif result.outcome == "diverged":
            self.changes.append(Change(decision, *result.output))
        else:
            if result.code is Reason.UNDETERMINED:
                self.undetermined[decision] = result.step
            reason = "; ".join(filter(None, [result.reason, result.private]))
            self.skipped[Skipped(result.code or Reason.RAISED, reason)] += 1
        self.notes += [note for note in result.notes if note not in self.notes]


class _ValueComparer(Replayer):
    """Runs the other model's replayer, and compares values only: another model may give them in another dtype."""

    def __init__(self, runner: Replayer, has_own_code: bool) -> None:
        super().__init__(runner.options)
        self._runner, self._has_own_code = runner, has_own_code
        self.needs_every_part = runner.needs_every_part

    def read_decision(self, entry: Entry) -> RecordedDecision:
        return self._runner.read_decision(entry)

    def replay(self, artifacts: ArtifactFolders, batch: Batch) -> list[Result]:
        if self.needs_every_part:
            return self._runner.replay(artifacts, batch)
        return self.judge(artifacts, batch, self._runner.run(artifacts, list(map(self.for_worker, batch))))

    def for_worker(self, decision: RecordedDecision) -> RecordedDecision:
        """Restore the job's module variables only if the job's sealed modules are in use."""
        if isinstance(decision.detail, dict) and (self._has_own_code or not self.options.trust_code):
            decision = decision._replace(detail={**decision.detail, "numbers": {}})
        return self._runner.for_worker(decision)

    def judge(self, artifacts: ArtifactFolders, batch: Batch, ran: Any) -> list[Result]:
        if unknown := step_replay.undetermined(ran["tape"]):
            return [unknown] * len(batch)
        if (answers := self._runner.new_answers(artifacts, batch, ran)) is None:
            raise NotReplayable(Reason.ANSWER_DIFFERS, _UNPAIRED)
        return [_compare_values(*pair) for pair in answers]


def _compare_values(recorded: Any, new: Any) -> Result:
    old_value, new_value = payloads.plain(recorded), payloads.plain(new)
    if is_close(old_value, new_value, THREADS_TOLERANCE):
        return Result("exact")
    return Result(
        "diverged",
        output=(old_value, new_value),
        notes=() if type(old_value) is type(new_value) else (_OTHER_KIND,),
    )


class _OtherModelReplay(Replay):
    """A replay in which one model stands in for every recorded one."""

    def __init__(self, model: str, options: ReplayOptions, access: AccessOptions) -> None:
        super().__init__(options)
        self._model = self._folder / "other"  # The clean room can read it there.
        self._model.mkdir()
        self._name, self._runner = _copy_model(model, self._model, options, access)
        self._has_own_code = any(self._model.rglob("*.py"))
        self._code_trees: dict[str, bool] = {}

    def _context_to_run(self, segment: Segment, context: Context) -> Context:
        """Drop the recorded model. Keep the job's own modules, unless the other model brings its own code."""
        if not context.replayer:
            raise NotReplayable(Reason.NO_REPLAYER, _NO_CALL)
        if context.replayer == APPLICATION:
            return context
        parts = context.components.get(Component.MODEL, ())
        may_use = self._options.trust_code and not self._has_own_code
        modules = tuple(each for each in parts if may_use and each.tree and self._is_code(segment, each.tree))
        components = {**context.components, Component.MODEL: modules}
        return context.model_copy(update={"components": components, "replayer": self._name})

    def _is_code(self, segment: Segment, tree: str) -> bool:
        if tree not in self._code_trees:
            self._code_trees[tree] = CODE_INDEX in blobs.read_tree(segment.storage().blobs, tree).files
        return self._code_trees[tree]

    def _replayer(self, context: Context) -> Replayer:
        is_whole = context.replayer == APPLICATION
        return _ValueComparer(super()._replayer(context) if is_whole else self._runner, self._has_own_code)

    def _folders(self, segment: Segment, context: Context, every_part: bool) -> dict[str, str]:
        folders = super()._folders(segment, context, every_part)
        if every_part:
            return {**folders, OTHER_MODEL: str(self._model)}
        if Component.CONFIG not in folders:
            raise NotReplayable(Reason.NO_REPLAYER, _NO_CALL)
        config = self._config(Path(folders[Component.CONFIG]))
        return {**folders, str(Component.MODEL): str(self._model), str(Component.CONFIG): str(config)}

    def _config(self, recorded: Path) -> Path:
        """Copy a recorded call's config, so that it loads the other model and accepts answers in any order."""
        if not (folder := recorded.with_name(f"other-{recorded.name}")).exists():
            call = json.loads(file.read_bytes()) if (file := recorded / "call.json").exists() else {}
            known = (versions.MODEL_CALL, versions.MLFLOW_CALL)
            if all(versions.why_unreadable(call, each) for each in known):
                raise NotReplayable(Reason.NO_REPLAYER, _NO_CALL)
            call = {"subject_column": None, **call, **self._runner.loader_fields(self._model, call)}
            call |= {"keeps_order": False, "schema": versions.newest(self._runner.call_versions)}
            shutil.copytree(recorded, folder)
            (folder / "call.json").write_text(json.dumps(call))
        return folder

    def _run(self, segment: Segment, context: Context, replayer: Replayer, batch: Batch) -> list[Result]:
        results = super()._run(segment, context, replayer, batch)
        has_sealed_code = context.components[Component.MODEL] and not replayer.needs_every_part
        return _with_note(results, _SEALED_CODE) if has_sealed_code else results

    def _in_part(self, run: RunBatch, members: dict[int, RecordedDecision], size: int) -> list[Result]:
        return _with_note(run(list(members.values())), _IN_PART)


def _copy_model(
    model: str, folder: Path, options: ReplayOptions, access: AccessOptions
) -> tuple[str, PredictionReplayer]:
    """Copy the model into the folder, and return the replayer that can load it, with its name."""
    for name in sorted(plugins("replayers")):
        with suppress(ImportError):
            runner = load_replayer(name, options)
            if isinstance(runner, PredictionReplayer) and runner.copy_model(model, folder, access):
                return name, runner
    raise BadInput(f"'{model}' is not a model's URI, a model's folder, or a file in a known format")


def _with_note(results: list[Result], note: str) -> list[Result]:
    return [replace(each, notes=(*each.notes, note)) for each in results]


def compare(
    contents: Contents,
    model: str,
    options: ReplayOptions,
    access: AccessOptions,
    advance: Callable[[int, int], None],
) -> Comparison:
    comparison = Comparison(has_unsealed=bool(contents.unfinished or contents.uncounted()))
    total = sum(len(segment.positions()) for segment in contents.segments)
    with _OtherModelReplay(model, options, access) as session:
        for segment in contents.segments:
            for batch in session.run(segment, segment.positions()):
                for _, _, decision, result in batch:
                    if result.code is Reason.NEEDS_TRUST:
                        fix = "pass --trust-code to run it in the clean room"
                        raise BadInput(f"comparing with {model} would run code: {fix}")
                    comparison.add(decision, result)
                advance(comparison.decisions, total)
    if dropped := sum(each.manifest.dropped for each in contents.segments if not each.excerpts):
        comparison.skipped[
            Skipped(Reason.NOT_CAPTURED, "dropped while recording, so not in the capsule")
        ] += dropped
    return comparison
