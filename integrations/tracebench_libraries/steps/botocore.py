"""botocore, and so boto3. One operation is one step, with its retries and with the credentials that it fetches on the way."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from tracebench.adapter.steps import (
    OpenStep,
    ResultCodec,
    StepInstrumentor,
    StepRequest,
    Tape,
    library_tape,
    open_position,
)
from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK
from tracebench_libraries.steps.exchanges import chunks_of, note_streamed_body, text_if_any
from tracebench_libraries.steps.urllib3 import RecordedBody, copy_as_read

_PARAMETERS = "tracebench_parameters"
_SECRETS = {
    *("SecretString", "SecretBinary", "Plaintext", "PrivateKeyPlaintext", "authorizationToken"),
    *("SSECustomerKey", "CopySourceSSECustomerKey", "set-cookie"),
}
"""The fields that hold a secret under a name that would not be masked otherwise."""
_OF_A_DATABASE = {"engine", "host", "username", "dbname", "dbInstanceIdentifier", "dbClusterIdentifier"}
"""What RDS keeps beside a password. Masking `postgres` wherever it turns up would break every URL."""
_IN_A_REPLAY = {
    "AWS_ACCESS_KEY_ID": MASK,
    "AWS_SECRET_ACCESS_KEY": MASK,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _hidden(secret: str | bytes) -> str | bytes:
    """A secret that is a JSON object stays one, since the job will parse it."""
    if isinstance(secret, bytes):
        return str(_hidden(secret.decode("latin-1"))).encode("latin-1")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(secret), dict):
            return json.dumps(_hidden_texts(fields))
    return str(_hidden_texts(secret))


def _hidden_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: each if name in _OF_A_DATABASE else _hidden_texts(each) for name, each in value.items()}
    if isinstance(value, str):
        known_secrets.remember(value, is_transient=open_position() is not None)
        return MASK
    return list(map(_hidden_texts, value)) if isinstance(value, list) else value


def _masked(value: Any) -> Any:
    """A copy without its secrets. Once they are known, they are masked wherever they go next."""
    if isinstance(value, dict):
        names = {"Value"} if value.get("Type") == "SecureString" else _SECRETS
        return {
            name: _hidden(each) if name in names and isinstance(each, str | bytes) else _masked(each)
            for name, each in value.items()
        }
    return list(map(_masked, value)) if isinstance(value, list) else value


def _ask(tape: Tape, client: Any, operation: Any, parameters: dict[str, Any]) -> StepRequest:
    request = _masked(parameters)
    for name, value in parameters.items():
        if type(value) is io.BytesIO:
            request[name] = value.getvalue()[value.tell() :]
        elif hasattr(value, "read"):
            del request[name]
            note_streamed_body(tape)
    return StepRequest(
        f"{operation.service_model.service_name}.{operation.name}", request, client.meta.region_name or ""
    )


def _keep(answer: tuple[Any, dict[str, Any]], step: OpenStep) -> tuple[Any, object]:
    response, parsed = answer
    output = {"status": response.status_code, "response": _masked(parsed)}
    events, body = (
        import_module("botocore.eventstream").EventStream,
        import_module("botocore.response").StreamingBody,
    )
    for name, value in parsed.items():
        if isinstance(value, events):
            output["events"], output["response"][name] = name, None
            value._parse_event = partial(_parsing, value._parse_event, step)
        elif isinstance(value, body):
            output["body"], chunks = name, list[bytes]()
            copy_as_read(response.raw, step, partial(_received, step, chunks))
            step.defer_output(partial(_with_body, output, chunks))
            return answer, None
    return answer, output


def _parsing(parse: Callable[[Any], Any], step: OpenStep, message: Any) -> Any:
    try:
        event = parse(message)
    except Exception as error:
        step.end(error)
        raise
    if event:
        step.add_item(event)
    return event


def _received(step: OpenStep, chunks: list[bytes], chunk: bytes | None) -> None:
    if chunk and step.count_bytes(len(chunk)):
        chunks.append(bytes(chunk))


def _with_body(output: dict[str, Any], chunks: list[bytes]) -> object:
    return {**output, "response": {**output["response"], output["body"]: text_if_any(b"".join(chunks))}}


def _restore(output: dict[str, Any], items: Iterator[Any]) -> tuple[Any, dict[str, Any]]:
    parsed = output["response"]
    if name := output.get("events"):
        parsed[name] = items
    if name := output.get("body"):
        body = io.BufferedReader(RecordedBody(chunks_of({"body": parsed[name]}, items)))
        parsed[name] = import_module("botocore.response").StreamingBody(body, None)
    headers = parsed.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return import_module("botocore.awsrequest").AWSResponse("", output["status"], headers, None), parsed


def _noting_parameters(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    parameters = run(*args, **kwargs)
    kwargs.get("context", {})[_PARAMETERS] = parameters
    return parameters


def _requesting(run: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        operation, _, context = args
        ask = partial(_ask, tape, client, operation, context.get(_PARAMETERS))
        return tape.call("tool", ask, partial(run, *args, **kwargs), ResultCodec(_keep, _restore))
    answer = run(*args, **kwargs)
    if client.meta.service_model.service_name in ("secretsmanager", "ssm", "kms"):
        _masked(answer[1])  # A secret that start-up or a step fetches may turn up in a decision.
    return answer


class BotocoreSteps(StepInstrumentor):
    """It is installed early, so that the AWS files that a client reads at start-up are not sealed as config."""

    is_early = True
    ignored_modules = tuple(
        f"botocore.{each}" for each in ("credentials", "configloader", "loaders", "tokens")
    )

    def patch(self, library: Any) -> None:
        self._client = library.BaseClient
        self.patches.wrap(self._client, "_emit_api_params", _noting_parameters)
        self.patches.wrap(self._client, "_make_request", _requesting)
        if self.is_replay:
            os.environ.update({**_IN_A_REPLAY, **os.environ})
            self.patches.when_imported("botocore.session", self._forget_profiles)

    def _forget_profiles(self, module: Any) -> None:
        self.patches.wrap(module.Session, "get_scoped_config", lambda *_: {})

    def describe(self, value: Any) -> dict[str, Any] | None:
        if type(value).__module__ == "boto3.resources.factory":
            names = [getattr(value, each) for each in value.meta.identifiers]
            return {"client": value.meta.client, "resource": value.meta.resource_model.name, "names": names}
        if type(value).__module__ != self.name or not isinstance(value, self._client):
            return None
        return {"service": value.meta.service_model.service_name, "region": value.meta.region_name}

    def stand_in(self, description: dict[str, Any]) -> Any:
        boto3 = import_module("boto3")
        if "service" in description:
            return boto3.client(description["service"], description["region"])
        meta = description["client"].meta
        service = boto3.resource(meta.service_model.service_name, meta.region_name)
        return (
            getattr(service, description["resource"])(*description["names"])
            if description["names"]
            else service
        )
