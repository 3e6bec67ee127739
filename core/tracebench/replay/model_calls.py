"""Finds the recorded calls that an OpenAI-compatible server can be asked again."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from tracebench.capsule.format import payloads, steps
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.steps import Step
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.entries import scan
from tracebench.errors import BadInput
from tracebench.replay.answers import Answer, answer_in
from tracebench.steps import batches
from tracebench.steps.servers import ENDPOINT, FAILURES, SERVER_FILE
from tracebench.store import blobs, versions

_PATHS = {
    "chat/completions": "/v1/chat/completions",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "completion": "/completion",
    "embedding": "/embedding",
}
_ASKED_BY = {"messages": "chat/completions", "prompt": "completions", "input": "embeddings"}
_FOR_THE_CLIENT = ("extra_body", "extra_headers", "extra_query", "timeout")


class ModelCall(NamedTuple):
    """One request that a model answered."""

    step: Step
    path: str
    request: dict[str, Any]
    answer: Answer
    source: str
    """The address that answered. A trace does not have it, so there it is the model's name."""
    names: tuple[object, ...]
    """What the request and the reply called the model."""
    server: dict[str, Any]
    """What a llama.cpp server said of itself. Empty for any other. `bound` has the digests of the bound weights."""
    is_all: bool
    """Whether the decision was this call, and nothing else."""


def model_calls(segment: Segment, wanted: Sequence[int]) -> Iterator[tuple[int, list[ModelCall]]]:
    """The position and the calls of each wanted decision that made any."""
    chosen, servers = set(wanted), dict[str, dict[str, Any]]()
    for _, members in groupby(
        scan(segment) if wanted else (), lambda each: each.record.batch or each.position
    ):
        batch = list(members)
        if chosen.isdisjoint(each.position for each in batch):
            continue
        held = [(each, trail) for each in batch if (trail := _trail(each))]
        if not held:
            continue
        if (context := batch[0].record.context) not in servers:
            servers[context] = _servers(segment, context)
        every = batches.joined([trail for _, trail in held]).steps
        calls = [call for each in every if (call := _call(each, servers[context], len(every) == 1))]
        own = {each.number for _, trail in held for each in trail.steps}
        shared = [each for each in calls if each.step.number not in own]
        by_number = {each.step.number: each for each in calls}
        for entry, trail in held:
            mine = [by_number[each.number] for each in trail.steps if each.number in by_number] + shared
            if mine and entry.position in chosen:
                yield entry.position, mine


def _trail(entry: Entry) -> steps.Trail | None:
    trail = None if entry.erased or entry.fault else steps.trail_in(entry.detail())
    return trail if trail and trail.form == "full" else None


def _servers(segment: Segment, context: str) -> dict[str, Any]:
    place, found = segment.storage().blobs, {}
    parts = segment.manifest.contexts[context].parts()
    trees = [blobs.read_tree(place, part.tree).files for _, part in parts if part.served and part.tree]
    bound = {blob.sha256 for files in trees for blob in files.values()}
    for files in trees:
        if file := files.get(SERVER_FILE):
            facts = json.loads(blobs.read_blob(place, file.sha256))
            if why := versions.why_unreadable(facts, versions.SERVER):
                raise BadInput(f"its {SERVER_FILE}: {why}")
            found[facts["address"]] = {**facts, "bound": bound}
    return found


def _call(step: Step, servers: dict[str, Any], is_alone: bool) -> ModelCall | None:
    """A request is a model's call only if its reply holds a model's answer."""
    is_span = step.kind == "model" or (step.kind == "retrieval" and is_alone)
    endpoint = ENDPOINT.search(step.name) if step.kind == "http" and step.name.startswith("POST ") else None
    if not (step.output and (endpoint or (is_span and step.use == "shown"))):
        return None
    with suppress(*FAILURES):
        request, reply = (payloads.plain(payloads.decode(each)) for each in (step.request, step.output))
        if endpoint:
            request, name = request["body"], endpoint["name"]
            if reply["status"] != 200 or not request.keys() & {*_ASKED_BY, "content"}:
                return None
            source, answer = step.where, answer_in(reply["body"])
        else:  # A span has the arguments that the client was given.
            [name] = [_ASKED_BY[each] for each in _ASKED_BY if each in request]
            given = {key: each for key, each in request.items() if key not in _FOR_THE_CLIENT}
            request, source = {**given, **(request.get("extra_body") or {})}, str(request["model"])
            # A tracer puts a stream together, and keeps only the fields that it knows.
            answer = answer_in(reply)._replace(is_abridged=bool(request.get("stream")))
            if answer.is_abridged and "0 content" not in answer.texts:
                return None
        server = servers.get(source, {})
        names = request.get("model"), server.get("model")
        return ModelCall(
            step, _PATHS[name], request, answer, source, names, server, is_alone and not endpoint
        )
    return None
