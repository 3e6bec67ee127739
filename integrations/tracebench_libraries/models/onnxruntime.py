"""ONNX Runtime's inference sessions, stored as the file that each was made from."""

import json
import os
import re
import shutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tracebench.adapter.models import ModelInstrumentor, NotReplayable, PlainCall, Reason
from tracebench.errors import BadInput
from tracebench.process.mode import Mode
from tracebench.store.objects import is_safe_key

_UNRECORDED_METHODS = ("run_async", "run_with_iobinding", "run_with_ort_values")
_EXTENDING_METHODS = ("register_custom_ops_library", "add_initializer", "add_external_initializers")
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
"""How protobuf writes the key that names a file of external weights, and the length of that name."""
_MAX_CELLS_AS_LISTS = 256
_CONFIG_KEYS = (
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.use_lut_gemm",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
)
"""The session's settings that can change an answer. A replay sets no other, since some make a session write files."""
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class OnnxruntimeInstrumentor(ModelInstrumentor):
    """Records `InferenceSession.run`. A row is one index along the first axis of the inputs."""

    versions = ("onnxruntime>=1.18", "onnxruntime-gpu>=1.18")
    methods = ("run",)
    non_deciding_callers = ("onnxruntime.quantization.calibrate",)
    needs_code = False

    saved_files = rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]"  # ONNX's version, then another field.

    def patch(self) -> None:
        self._load_tokens: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
        """A token for each time that a session read its model."""
        self._disabled_optimizers: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()
        self._extended: WeakSet[Any] = WeakSet()
        library = import_module("onnxruntime")
        self.watch_class(library.InferenceSession)
        self.patches.wrap(library.InferenceSession, "_create_inference_session", self._create_session)
        for name in _UNRECORDED_METHODS:
            self.patches.wrap(
                library.InferenceSession, name, self.uncounted(f"ONNX Runtime's {name} is not recorded")
            )
        for name in _EXTENDING_METHODS:
            self.patches.wrap(library.SessionOptions, name, self._extend_options)

    def _create_session(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> None:
        """A session cannot write its model out, and its file may be replaced later, so the model is stored now."""
        run(*args, **kwargs)
        with self.capture.faults.guard("store a model"):
            self._load_tokens[model] = object()
            disabled = args[2] if len(args) > 2 else kwargs.get("disabled_optimizers")
            self._disabled_optimizers[model] = sorted(disabled or ())
            if not Mode.current().is_replay:
                self.capture.pins.pin_model(model, self)

    def _extend_options(self, run: Callable[..., Any], options: Any, args: Any, kwargs: Any) -> Any:
        with self.capture.faults.guard("store a model"):
            self._extended.add(options)
        return run(*args, **kwargs)

    def state(self, model: Any) -> Hashable:
        return self._load_tokens.get(model)

    def keeps_order(self, model: Any) -> bool:
        return True

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        arguments = dict(zip(("output_names", "input_feed"), args, strict=False)) | dict(kwargs)
        feed = {name: import_module("numpy").asarray(each) for name, each in arguments["input_feed"].items()}
        outputs = list(arguments["output_names"] or (each.name for each in model.get_outputs()))
        size = max(len(each) if each.ndim else 0 for each in feed.values())
        batched = {name: each for name, each in feed.items() if each.shape[:1] == (size,)}
        options = {
            "outputs": outputs,
            "dtypes": {name: each.dtype.str for name, each in batched.items()},
            "others": {name: each for name, each in feed.items() if name not in batched},
        }
        return PlainCall([_as_rows(batched)], options, partial(_answers, outputs, size))

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        [rows], array = args, import_module("numpy").array
        feed = {name: array([row[name] for row in rows], dtype) for name, dtype in kwargs["dtypes"].items()}
        return _answers(kwargs["outputs"], len(rows), model.run(kwargs["outputs"], feed | kwargs["others"]))

    def snapshot(self, model: Any, folder: Path) -> None:
        if model._model_path and model not in self._load_tokens:
            raise BadInput("was read from its file before autologging began")
        if model._sess_options_initial is not None and model._sess_options_initial in self._extended:
            raise BadInput("has operators or weights that are not in its file")
        data = model._model_bytes or Path(model._model_path).read_bytes()
        (folder / ("model.ort" if data[4:8] == b"ORTM" else "model.onnx")).write_bytes(data)
        options = model.get_session_options()
        weights = _config(options, [_WEIGHTS_FOLDER]).get(_WEIGHTS_FOLDER)
        weights = weights or (model._model_path and os.path.dirname(os.path.abspath(model._model_path)))
        for name in set(_external_files(data)):
            if not (weights and is_safe_key(name)):
                raise BadInput("has external weights that cannot be found")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(weights, name), folder / name)
        description = {
            "providers": model.get_providers(),
            "optimization": int(options.graph_optimization_level),
            "threads": options.intra_op_num_threads,
            "config": _config(options, _CONFIG_KEYS),
            "disabled_optimizers": self._disabled_optimizers.get(model, []),
        }
        (folder / "session.json").write_text(json.dumps(description))

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        library = import_module("onnxruntime")
        return library.InferenceSession(file, providers=["CPUExecutionProvider"], read_config_from_model=0)

    def load(self, folder: Path, trust_code: bool) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        library, description = (
            import_module("onnxruntime"),
            json.loads((folder / "session.json").read_bytes()),
        )
        # Azure's provider calls a remote service.
        providers = [each for each in description["providers"] if each != "AzureExecutionProvider"]
        if absent := set(providers) - set(library.get_available_providers()):
            raise NotReplayable(Reason.OTHER_RUNTIME, f"it ran on {min(absent)}, which is not installed here")
        options = library.SessionOptions()
        options.graph_optimization_level = library.GraphOptimizationLevel(description["optimization"])
        options.intra_op_num_threads = description["threads"]
        file = folder / "model.onnx" if (folder / "model.onnx").exists() else folder / "model.ort"
        for key in description.get("config", {}).keys() & _CONFIG_KEYS:
            options.add_session_config_entry(key, description["config"][key])
        disabled = description.get("disabled_optimizers")
        return library.InferenceSession(
            file, options, providers, read_config_from_model=0, disabled_optimizers=disabled
        )


def _config(options: Any, keys: Sequence[str]) -> dict[str, str]:
    entries = {}
    for key in keys:
        with suppress(RuntimeError):  # It is not set.
            entries[key] = options.get_session_config_entry(key)
    return entries


def _external_files(model: bytes) -> Iterator[str]:
    for found in _LOCATION.finditer(model):
        length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(found[1]))
        yield model[found.end() : found.end() + length].decode().removeprefix("./")


def _as_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    cells = (
        each.tolist() if hasattr(each, "size") and each[:1].size <= _MAX_CELLS_AS_LISTS else list(each)
        for each in columns.values()
    )
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def _answers(names: Sequence[str], size: int, outputs: Sequence[Any]) -> Any:
    """Return one answer for each row. If an output has another length, the call is one decision."""
    is_by_row = all(getattr(each, "ndim", 1) and len(each) == size for each in outputs)
    named = dict(zip(names, outputs, strict=True))
    return _as_rows(named) if is_by_row else tuple(named.items())
