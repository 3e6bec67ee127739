"""Notices where a job reads each version of a prompt, so that a decision lists its own version and no other."""

import json
import sys
from collections.abc import Callable
from typing import Any

from tracebench.adapter.models import JobCapture
from tracebench.process.patches import Patches
from tracebench_mlflow.evidence.traces import LINKED_PROMPTS, PROMPTS_TAG


class PromptReads:
    """Reports each use of a prompt's text to the job's pins, and remembers those of each open trace."""

    def __init__(self, capture: JobCapture, patches: Patches) -> None:
        self._capture, self._patches = capture, patches
        self._by_trace: dict[str, set[str]] = {}

    def watch(self, module: Any) -> None:
        read = (cls := module.PromptVersion).template.fget

        def template(prompt: Any) -> Any:
            # MLflow reads it to log a span's arguments, and TraceBench to store them.
            if not str(sys._getframe(1).f_globals.get("__name__")).startswith(("mlflow.", "tracebench")):
                self.note(prompt)
            return read(prompt)

        self._patches.replace(cls, "template", property(template))
        for name in ("format", "to_single_brace_format"):
            self._patches.wrap(cls, name, self._on_format)

    def _on_format(self, run: Callable[..., Any], prompt: Any, args: Any, kwargs: Any) -> Any:
        self.note(prompt)
        return run(*args, **kwargs)

    def note(self, prompt: Any) -> None:
        with self._capture.faults.guard("tell which version of a prompt is used"):
            self._capture.loads.note_use(prompt.uri)
            if span := sys.modules["mlflow"].get_current_active_span():
                self._by_trace.setdefault(span.trace_id, set()).add(prompt.uri)

    def tag(self, info: Any) -> None:
        """Name an ended trace's prompts in a tag, if its run would link other versions of them too."""
        used, pins = self._by_trace.pop(info.trace_id, set()), self._capture.pins
        if not pins.loaded:
            return
        loaded = pins.of_run(self._capture.runs.active_key())
        own = {pin.uris[-1]: pin not in loaded for pin in self._capture.loads.prompts(loaded, used)}
        versions = {pin.uris[-1] for pin in loaded if pin.uris[-1].startswith("prompts:/")}
        if len({each.split("/")[1] for each in versions}) < len(versions):
            links = [
                {"name": uri.split("/")[1], "version": uri.split("/")[2], "is_doubted": is_doubted}
                for uri, is_doubted in own.items()
                if uri in used or LINKED_PROMPTS not in info.tags
            ]
            info.tags[PROMPTS_TAG] = json.dumps(links)
