"""Finds the recorded calls that can be sent again to an OpenAI-compatible server."""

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
from tracebench.replay.answers import Answer, parse_answer
from tracebench.steps import batches
from tracebench.steps.servers import SERVER_ERRORS, SERVER_FILE, server_adapters
from tracebench.store import blobs, versions

_PATH_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/embeddings"}
_CLIENT_ARGUMENTS = ("extra_body", "extra_headers", "extra_query", "timeout")


class ModelCall(NamedTuple):
    """One request that a model answered."""

    step: Step
    path: str
    request: dict[str, Any]
    answer: Answer
    source: str
    """The address of the server that answered. A trace has no address, so for a trace it is the model's name."""
    names: tuple[object, ...]
    """The model's name in the request, and on the server."""
    server: dict[str, Any]
    """The server's recorded `SERVER_FILE`, if any, with the digests of the bound weights under `bound`."""
    is_whole_decision: bool
    """Whether the decision was this call, and nothing else."""


def model_calls(segment: Segment, wanted: Sequence[int]) -> Iterator[tuple[int, list[ModelCall]]]:
    """Yield the position and the calls of each wanted decision that made any."""
    chosen, servers = set(wanted), dict[str, dict[str, Any]]()
    entries = scan(segment) if wanted else ()
    for _, members in groupby(entries, lambda each: each.record.batch or each.position):
        batch = list(members)
        if chosen.isdisjoint(each.position for each in batch):
            continue
        trails = [(each, trail) for each in batch if (trail := _full_trail(each))]
        if not trails:
            continue
        if (context := batch[0].record.context) not in servers:
            servers[context] = _recorded_servers(segment, context)
        all_steps = batches.joined([trail for _, trail in trails]).steps
        calls = [
            call for each in all_steps if (call := _parse_call(each, servers[context], len(all_steps) == 1))
        ]
        unshared = {each.number for _, trail in trails for each in trail.steps}
        shared = [each for each in calls if each.step.number not in unshared]
        by_number = {each.step.number: each for each in calls}
        for entry, trail in trails:
            entry_calls = [
                by_number[each.number] for each in trail.steps if each.number in by_number
            ] + shared
            if entry_calls and entry.position in chosen:
                yield entry.position, entry_calls


def _full_trail(entry: Entry) -> steps.Trail | None:
    trail = None if entry.erased or entry.fault else steps.trail_in(entry.detail())
    return trail if trail and trail.form == "full" else None


def _recorded_servers(segment: Segment, context: str) -> dict[str, Any]:
    store, by_address = segment.storage().blobs, {}
    parts = segment.manifest.contexts[context].parts()
    trees = [blobs.read_tree(store, part.tree).files for _, part in parts if part.served and part.tree]
    bound = {blob.sha256 for files in trees for blob in files.values()}
    for files in trees:
        if file := files.get(SERVER_FILE):
            facts = json.loads(blobs.read_blob(store, file.sha256))
            if why := versions.why_unreadable(facts, versions.SERVER):
                raise BadInput(f"cannot read the capsule's {SERVER_FILE}: {why}")
            by_address[facts["address"]] = {**facts, "bound": bound}
    return by_address


def _replay_path(step: Step) -> str | None:
    if step.kind == "http" and step.name.startswith("POST "):
        for adapter in server_adapters():
            if name := adapter.endpoint_of(step.name):
                return adapter.endpoints[name]
    return None


def _parse_call(step: Step, servers: dict[str, Any], is_only_step: bool) -> ModelCall | None:
    """Return None unless the step is a request whose reply holds a model's answer."""
    is_span = step.use == "shown" and (step.kind == "model" or (step.kind == "retrieval" and is_only_step))
    path = _replay_path(step)
    if not (step.output and (path or is_span)):
        return None
    with suppress(*SERVER_ERRORS):
        request, reply = (payloads.plain(payloads.decode(each)) for each in (step.request, step.output))
        if path:
            request = request["body"]
            if reply["status"] != 200 or not request.keys() & {*_PATH_BY_FIELD, "content"}:
                return None
            source, answer = step.where, parse_answer(reply["body"])
        else:  # A span has the arguments that the client was given.
            [path] = [_PATH_BY_FIELD[each] for each in _PATH_BY_FIELD if each in request]
            arguments = {key: each for key, each in request.items() if key not in _CLIENT_ARGUMENTS}
            request, source = {**arguments, **(request.get("extra_body") or {})}, str(request["model"])
            # A tracer joins a stream's chunks, and keeps only the fields that it knows.
            answer = parse_answer(reply)._replace(is_abridged=bool(request.get("stream")))
            if answer.is_abridged and "0 content" not in answer.texts:
                return None
        server = servers.get(source, {})
        names = request.get("model"), server.get("model")
        return ModelCall(step, path, request, answer, source, names, server, is_only_step and is_span)
    return None
