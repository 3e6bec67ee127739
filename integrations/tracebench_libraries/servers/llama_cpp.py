"""The adapter for llama.cpp's server: its own endpoints, its description of itself, and its prompt cache."""

import _thread
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlencode

from tracebench.adapter.steps import ModelServer, ServerSnapshot
from tracebench.process.session import SessionState
from tracebench.store.blobs import digest_of
from tracebench_libraries.servers import gguf

_TIMEOUT_SECONDS = 2
_BACKOFF_SECONDS = 60
_FIRST_SHARD = re.compile(r"-00001-of-(\d{5})\.gguf$")
_CACHE_WARNING = (
    "llama.cpp may have used its prompt cache, which can change an answer: "
    "send `cache_prompt: false`, or start the server with --no-cache-prompt"
)


class _KnownServers(SessionState):
    """The llama.cpp servers that this process has described."""

    def __init__(self) -> None:
        self.latest: dict[str, tuple[object, ServerSnapshot]] = {}
        """By server and model: the last replies of `/props` and `/lora-adapters`, and their snapshot."""
        self.first_process: dict[tuple[str, str], str | None] = {}
        """By server and weights path: the first server process that answered."""
        self.retry_at: dict[str, float] = {}
        """When to try again with each server that timed out."""


class LlamaCppServer(ModelServer):
    program = "llama.cpp"
    endpoints: ClassVar = {
        **ModelServer.endpoints,
        **dict.fromkeys(("chat/completion", "infill")),
        "completion": "/completion",
        "embedding": "/embedding",
    }

    def describe(self, model: str | None) -> ServerSnapshot:
        """`model` matters only to a server that routes between several."""
        known = _KnownServers.current()
        query = "?" + urlencode({"model": model, "autoload": "false"}) if model else ""

        def get(path: str) -> Any:
            return json.loads(self.fetch(path + query, _TIMEOUT_SECONDS)[1])

        # Ask every time: a restart shows only in `media_marker`, which each server process draws at random.
        props = get("/props")
        previous, snapshot = known.latest.get(self.root + query, (None, None))
        # A LoRA adapter's scale can change while the server runs, but no adapter can be added.
        adapters = get("/lora-adapters") if (props, []) != previous else []
        if snapshot and (props, adapters) == previous:
            return snapshot.recheck_files()
        listed = (each for each in get("/v1/models")["data"] if each["id"] == props["model_alias"])
        settings, weights = props["default_generation_settings"], props["model_path"]
        process = digest_of(marker.encode()) if (marker := props.get("media_marker")) else None
        facts = {
            "build": props["build_info"],
            "process": process,
            "model": os.path.basename(weights),
            "shape": next((each.get("meta") for each in listed), None),
            "adapters": {os.path.basename(each["path"]): each["scale"] for each in adapters},
            "slots": props["total_slots"],
            "context": settings["n_ctx"],
            "settings": dict(settings["params"]),
            "chat_template": props.get("chat_template"),
        }
        snapshot = self.snapshot(facts, [weights, *(each["path"] for each in adapters)])
        if known.first_process.setdefault((self.root, weights), process) != process:
            snapshot = snapshot._replace(has_restarted=True)
        known.latest[self.root + query] = (props, adapters), snapshot
        return snapshot

    def describe_in_background(self, model: str | None, is_reachable: bool) -> Callable[[], ServerSnapshot]:
        """Start `describe` while the job reads its answer, and return a function that waits for the snapshot."""
        snapshot, done = ServerSnapshot(type(self), self.address), threading.Event()
        retry_at, deadline = _KnownServers.current().retry_at, time.monotonic() + _TIMEOUT_SECONDS

        def describe() -> None:
            nonlocal snapshot
            with suppress(Exception):
                snapshot = self.describe(model)
            done.set()

        def wait() -> ServerSnapshot:
            if not done.wait(deadline - time.monotonic()):
                retry_at[self.root] = time.monotonic() + _BACKOFF_SECONDS
            return snapshot

        if is_reachable and time.monotonic() >= retry_at.get(self.root, 0):
            # A `threading.Thread` would count as the decision's work, and its connection would show as a gap.
            _thread.start_new_thread(describe, ())
        else:
            done.set()
        return wait

    @staticmethod
    def shards_of(path: str) -> list[str]:
        if not (match := _FIRST_SHARD.search(path)):
            return [path]
        stem, count = path[: match.start()], match[1]
        return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]

    @staticmethod
    def weights_match(facts: Mapping[str, Any], shards: Sequence[Path]) -> bool:
        shape = facts["shape"] or {}
        return gguf.have_size(shards, shape.get("n_params", -1), shape.get("size", -1))

    @staticmethod
    def to_openai_event(event: Any) -> Any:
        """llama.cpp's own endpoints return a bare choice, or a bare list of choices."""
        if isinstance(event, list):
            event = {"choices": event}
        choices = [
            {
                **each,
                "finish_reason": each.get("finish_reason") or each.get("stop_type"),
                "logprobs": [each.get("logprobs"), each.get("completion_probabilities")],
            }
            for each in event.get("choices", event.get("data", [event]))
        ]
        cached = {"cached_tokens": event["timings"].get("cache_n")} if "timings" in event else {}
        return {**event, "choices": choices, **cached}

    @staticmethod
    def cache_warning(request: Mapping[str, Any], cached_tokens: int | None) -> str | None:
        return _CACHE_WARNING if cached_tokens != 0 and request.get("cache_prompt") is not False else None

    def restore_prompt_cache(
        self, request: dict[str, Any], cached_tokens: int, post: Callable[[str, dict[str, Any]], Any]
    ) -> dict[str, Any]:
        """A prompt's cached prefix is computed apart from the rest, which changes the rounding and so the tokens."""
        model, slot = {"model": request["model"]} if "model" in request else {}, {"id_slot": 0}
        tokens = post("/apply-template", request)["prompt"] if "messages" in request else request["prompt"]
        if isinstance(tokens, str):
            tokens = post("/tokenize", {**model, "content": tokens, "add_special": True})["tokens"]
        # Send a prompt of the same length, which shares only the cached prefix with the real one.
        other_token = 0 if tokens[cached_tokens] else 1
        prompt = tokens[:cached_tokens] + [other_token] * (len(tokens) - cached_tokens)
        post("/completion", {**model, **slot, "prompt": prompt, "n_predict": 1, "cache_prompt": False})
        return {**request, **slot}
