"""The callback for `transformers.Trainer`. Its events carry no batches, so it watches the model itself."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
import wandb
from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback

from tracebench.adapter.custom_calls import CallWriter
from tracebench.adapter.hooks import RunWriter
from tracebench.adapter.models import JobCapture, is_inside_call
from tracebench.errors import BadInput
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component
from tracebench.process.library_versions import require_versions
from tracebench.process.session import SessionState
from tracebench.text.safe_text import counted, without_secrets
from tracebench_torch.calls import Method
from tracebench_torch.capturing.watcher import Watcher, base_of, can_generate, is_being_traced, tapped
from tracebench_wandb.autolog.hooks import current_sdk_run, watch_run
from tracebench_wandb.autolog.ranks import Ranks, rank_and_size
from tracebench_wandb.supported import WANDB

_EVALUATION_METHODS = ("evaluate", "predict", "evaluation_loop", "prediction_step")
_TRAINING_METHODS = ("train", "_inner_training_loop")
_UNSEEN_BATCH = CaptureGap(
    what="a batch was not seen: the model was compiled or replicated, or the callback was added late",
    fix="pass the callback to Trainer(callbacks=…), and evaluate with no torch.compile, on one device for each process",
)


class _CallbackState(SessionState):
    """The state that all callbacks share."""

    def __init__(self) -> None:
        self.models: WeakSet[Any] = WeakSet()
        self.declared_by: WeakKeyDictionary[RunWriter, object] = WeakKeyDictionary()
        """For each recording, the `_turn` of the callback whose arguments and seeds are in its context."""


def _trainer_in(methods: tuple[str, ...]) -> Any:
    """Find the trainer that is running one of these methods, from the call stack.

    No callback event marks the start of an evaluation, or the end of an interrupted training.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name in methods and isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    return None


def _on_call(method: Method, original: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    if is_being_traced() or model is None or model.training or model not in _CallbackState.current().models:
        return original(*args, **kwargs)
    callback = None
    with JobCapture.current().dropping_on_failure(args, kwargs):
        callback = _callback_for(model)
    if callback is None:
        return original(*args, **kwargs)
    return callback._watch(model, method, original, args, kwargs)


_ON_FORWARD, _ON_GENERATE = partial(_on_call, "forward"), partial(_on_call, "generate")


def _callback_for(model: Any) -> "TraceBenchCallback | None":
    """Return the callback of the trainer that is evaluating this model, if any.

    Trainers can share a model or a callback, and one trainer's model can be another's teacher.
    """
    if (trainer := _trainer_in(_EVALUATION_METHODS)) is None:
        return None
    handler = trainer.callback_handler
    callbacks = [each for each in handler.callbacks if isinstance(each, TraceBenchCallback)]
    if not callbacks or not any(base_of(each) is model for each in (trainer.model, handler.model)):
        return None
    if callbacks[0]._args is not trainer.args:
        callbacks[0]._attach_to_trainer(
            trainer.args, {"model": model, "processing_class": trainer.processing_class}
        )
    return callbacks[0]


def _patch_class(model: Any) -> None:
    """Patch the model's class.

    DataParallel would copy a patch on the instance to replicas on other devices.
    """
    patches = JobCapture.current().patches
    patches.wrap(type(model), "forward", _ON_FORWARD)
    if can_generate(model):
        patches.wrap(type(model), "generate", _ON_GENERATE)
        patches.wrap(type(model), "_get_logits_processor", tapped)


class TraceBenchCallback(TrainerCallback):  # type: ignore[misc]
    """A Trainer callback that records the seeds, arguments, runtime, weights and predictions into the W&B run.

    With `weights="all"`, evaluations in mid-training are recorded too, and each stores the weights that it ran on.
    See docs/wandb.md.
    """

    def __init__(self, weights: Literal["final", "all"] = "final") -> None:
        if weights not in ("final", "all"):
            raise BadInput(f"weights is 'final' or 'all', not {weights!r}")
        self._every_checkpoint = weights == "all"
        self._args: Any = None
        self._tokenizer: Any = None
        self._watcher: Watcher | None = None
        self._has_had_run = False
        self._turn = object()
        self._saw_call = False
        self._generated_from: list[Any] = []
        self._skipped_batches = 0

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach_to_trainer(args, kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach_to_trainer(args, kwargs)  # A search makes a new model for each trial.
        self._skipped_batches, self._has_had_run = 0, False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watcher = None
        with JobCapture.current().faults.guard("store the final weights"):
            if state.is_world_process_zero and (watcher := self._current_watcher(is_batch=False)):
                watcher.keep(base_of(kwargs["model"]))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saw_call, self._saw_call, self._generated_from = self._saw_call, False, []
        if not self._is_recording():
            self._skipped_batches += 1
        elif not saw_call:
            self._attach_to_trainer(args, kwargs)
            with JobCapture.current().dropping_on_failure((), {}):
                if watcher := self._current_watcher():
                    watcher.writer.run_writer.lose(_UNSEEN_BATCH)
                    watcher.writer.faults.report("record a decision", BadInput(_UNSEEN_BATCH.what))

    def _attach_to_trainer(self, args: Any, objects: dict[str, Any]) -> None:
        with JobCapture.current().faults.guard("watch the trainer's model"):
            tokenizer, model = objects.get("processing_class"), base_of(objects["model"])
            self._tokenizer = tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None
            self._args, self._watcher = args, None
            _patch_class(model)
            _CallbackState.current().models.add(model)

    def _is_recording(self) -> bool:
        return self._every_checkpoint or _trainer_in(_TRAINING_METHODS) is None

    def _watch(self, model: Any, method: Method, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # After generating, a step runs the model again on the same tensors, only for its loss.
        inputs, self._saw_call = kwargs.get(getattr(model, "main_input_name", "")), True
        is_for_loss = method == "forward" and any(inputs is each for each in self._generated_from)
        if method == "generate" and inputs is not None:
            self._generated_from = [inputs]
        watcher = None
        if self._is_recording() and not (is_for_loss or is_inside_call()):
            with JobCapture.current().dropping_on_failure(args, kwargs):
                watcher = (
                    self._current_watcher() if method == "generate" or not torch.is_grad_enabled() else None
                )
        return watcher.watch(model, method, run, args, kwargs) if watcher else run(*args, **kwargs)

    def _current_watcher(self, is_batch: bool = True) -> Watcher | None:
        if (writer := self._writer(is_batch)) is None:
            return None
        if self._watcher is None or self._watcher.writer.run_writer is not writer:
            self._watcher, self._turn = Watcher(CallWriter(writer), self._tokenizer, condense=True), object()
        if (
            _CallbackState.current().declared_by.get(writer) is not self._turn
        ):  # Another trainer may have had the recorder since.
            self._declare(self._watcher)
            _CallbackState.current().declared_by[writer] = self._turn
        return self._watcher

    def _writer(self, is_batch: bool) -> RunWriter | None:
        require_versions(WANDB)
        rank, size = rank_and_size()
        if rank:
            return Ranks.current().follow(rank)
        if wandb.run is None and not self._has_had_run:
            self._has_had_run = True
            # As the stock callback would. It takes this run over if it comes later.
            name = None if self._args.run_name == self._args.output_dir else self._args.run_name
            with JobCapture.current().faults.guard("start a W&B run"):
                wandb.init(project=os.environ.get("WANDB_PROJECT", "huggingface"), name=name)
        self._has_had_run = True
        if (run := current_sdk_run()) is None:
            if size > 1:
                Ranks.current().dismiss()
            return None
        watched = watch_run(run)
        if size > 1 and is_batch:
            Ranks.current().lead(watched, size)
        return watched.run_writer

    def _declare(self, watcher: Watcher) -> None:
        arguments = without_secrets(json.loads(json.dumps(self._args.to_dict(), default=str)))
        source = "the training arguments"
        if self._skipped_batches:
            source += (
                f"; {counted(self._skipped_batches, 'evaluation batch')} in mid-training went unrecorded"
            )
        watcher.writer.declare(
            Component.CONFIG, source, {"training_args.json": json.dumps(arguments).encode()}
        )
        seeds = {"seed": self._args.seed, "data_seed": self._args.data_seed}
        watcher.writer.declare(
            Component.SEED,
            f"the trainer's seed {self._args.seed}",
            {"seeds.json": json.dumps(seeds).encode()},
        )
