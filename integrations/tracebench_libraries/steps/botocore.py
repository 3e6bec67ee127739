"""Records each botocore or boto3 operation as one step, which includes its retries and its fetching of credentials."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import wrapt

from tracebench.adapter.steps import (
    OpenStep,
    ResultCodec,
    StepInstrumentor,
    StepRequest,
    at_position,
    library_tape,
    open_position,
)
from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK
from tracebench_libraries.steps.exchanges import recorded_chunks, text_or_bytes
from tracebench_libraries.steps.uploads import Upload, whole_body
from tracebench_libraries.steps.urllib3 import RecordedBody, copy_as_read

_PARAMETERS = "tracebench_parameters"
_BLOCK_SIZE = 1 << 20
_SECRET_FIELDS = {
    *("SecretString", "SecretBinary", "Plaintext", "PrivateKeyPlaintext", "authorizationToken"),
    *("SSECustomerKey", "CopySourceSSECustomerKey", "set-cookie"),
}
"""The fields that hold a secret under a name that would not be masked otherwise."""
_NOT_SECRET_IN_RDS = {"engine", "host", "username", "dbname", "dbInstanceIdentifier", "dbClusterIdentifier"}
"""The fields that an RDS secret has beside its password. Masking `postgres` everywhere would break every URL."""
_REPLAY_VARIABLES = {
    "AWS_ACCESS_KEY_ID": MASK,
    "AWS_SECRET_ACCESS_KEY": MASK,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _mask_secret(secret: str | bytes) -> str | bytes:
    """A secret that is a JSON object stays one, since the job will parse it."""
    if isinstance(secret, bytes):
        return str(_mask_secret(secret.decode("latin-1"))).encode("latin-1")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(secret), dict):
            return json.dumps(_mask_strings(fields))
    return str(_mask_strings(secret))


def _mask_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: each if name in _NOT_SECRET_IN_RDS else _mask_strings(each) for name, each in value.items()
        }
    if isinstance(value, str):
        known_secrets.remember(value, is_transient=open_position() is not None)
        return MASK
    return list(map(_mask_strings, value)) if isinstance(value, list) else value


def _without_secrets(value: Any) -> Any:
    """Return a masked copy. Its secrets are also remembered, so that they are masked wherever the job puts them next."""
    if isinstance(value, dict):
        names = {"Value"} if value.get("Type") == "SecureString" else _SECRET_FIELDS
        return {
            name: _mask_secret(each)
            if name in names and isinstance(each, str | bytes)
            else _without_secrets(each)
            for name, each in value.items()
        }
    return list(map(_without_secrets, value)) if isinstance(value, list) else value


class _CopyingFile(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a file that an operation sends. botocore may read it for a checksum, seek back, and read it again."""

    def __init__(self, file: Any, upload: Upload) -> None:
        super().__init__(file)
        self._self_upload, self._self_has_moved = upload, False

    def __getattr__(self, name: str) -> Any:
        self._self_has_moved |= name == "seek"
        return getattr(self.__wrapped__, name)

    def read(self, *args: Any, **kwargs: Any) -> Any:
        upload, size = self._self_upload, next(iter((*args, *kwargs.values())), None)
        upload.begin(from_start=self._self_has_moved)
        self._self_has_moved = False
        try:
            with at_position(upload.position):
                upload.add(data := self.__wrapped__.read(*args, **kwargs))
        except Exception as error:
            upload.end(error)
            raise
        if size is None or size < 0 or (size and not data):
            upload.end()
        return data


def _copied_files(parameters: dict[str, Any]) -> list[_CopyingFile]:
    return [each for each in parameters.values() if type(each) is _CopyingFile]


def _blocks(file: Any) -> Iterator[Any]:
    while block := file.read(_BLOCK_SIZE):
        yield block


def _step_request(name: str, region: str, parameters: dict[str, Any]) -> StepRequest:
    request: dict[str, object] = {}
    for field, value in _without_secrets(parameters).items():
        if type(value) is _CopyingFile:
            request |= value._self_upload.fields()
        elif type(value) is io.BytesIO:
            request |= whole_body(field, value.getvalue()[value.tell() :])
        else:
            request |= whole_body(field, value) if type(value) is bytes else {field: value}
    is_unfinished = not all(each._self_upload.ending for each in _copied_files(parameters))
    return StepRequest(name, request, region, is_unfinished=is_unfinished)


def _record_response(
    files: list[_CopyingFile], answer: tuple[Any, dict[str, Any]], step: OpenStep
) -> tuple[Any, object]:
    response, parsed = answer
    for file in files if response.status_code < 300 else ():
        file._self_upload.on_accepted()
    output = {"status": response.status_code, "response": _without_secrets(parsed)}
    events, body = (
        import_module("botocore.eventstream").EventStream,
        import_module("botocore.response").StreamingBody,
    )
    for name, value in parsed.items():
        if isinstance(value, events):
            output["events"], output["response"][name] = name, None
            value._parse_event = partial(_parse_and_record, value._parse_event, step)
        elif isinstance(value, body):
            output["body"], chunks = name, list[bytes]()
            copy_as_read(response.raw, step, partial(_buffer_chunk, step, chunks))
            step.defer_output(partial(_with_body, output, chunks))
            return answer, None
    return answer, output


def _parse_and_record(parse: Callable[[Any], Any], step: OpenStep, message: Any) -> Any:
    try:
        event = parse(message)
    except Exception as error:
        step.end(error)
        raise
    if event:
        step.add_item(event)
    return event


def _buffer_chunk(step: OpenStep, chunks: list[bytes], chunk: bytes | None) -> None:
    if chunk and step.count_bytes(len(chunk)):
        chunks.append(bytes(chunk))


def _with_body(output: dict[str, Any], chunks: list[bytes]) -> object:
    return {**output, "response": {**output["response"], output["body"]: text_or_bytes(b"".join(chunks))}}


def _restore(output: dict[str, Any], items: Iterator[Any]) -> tuple[Any, dict[str, Any]]:
    parsed = output["response"]
    if name := output.get("events"):
        parsed[name] = items
    if name := output.get("body"):
        body = io.BufferedReader(RecordedBody(recorded_chunks({"body": parsed[name]}, items)))
        parsed[name] = import_module("botocore.response").StreamingBody(body, None)
    headers = parsed.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return import_module("botocore.awsrequest").AWSResponse("", output["status"], headers, None), parsed


def _save_parameters(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    parameters = run(*args, **kwargs)
    files = [
        name for name, each in parameters.items() if hasattr(each, "read") and type(each) is not io.BytesIO
    ]
    if files and (tape := library_tape()):
        parameters = parameters | {name: _CopyingFile(parameters[name], Upload(tape, name)) for name in files}
    kwargs.get("context", {})[_PARAMETERS] = parameters
    return parameters


def _make_request(run: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        operation, _, context = args
        name, parameters = (
            f"{operation.service_model.service_name}.{operation.name}",
            context.get(_PARAMETERS, {}),
        )
        files = _copied_files(parameters)
        for file in files if tape.is_replay else ():
            file._self_upload.prepare_replay("tool", name)
            file._self_upload.read(partial(_blocks, file.__wrapped__))
        request = partial(_step_request, name, client.meta.region_name or "", parameters)
        codec = ResultCodec(partial(_record_response, files), _restore)
        return tape.call("tool", request, partial(run, *args, **kwargs), codec)
    answer = run(*args, **kwargs)
    if client.meta.service_model.service_name in ("secretsmanager", "ssm", "kms"):
        _without_secrets(answer[1])  # A secret that start-up or a step fetches may turn up in a decision.
    return answer


class BotocoreSteps(StepInstrumentor):
    """It is installed early, so that the AWS files that a client reads at start-up are not stored as config."""

    versions = "botocore>=1.34,<2"
    uses_sockets = True
    is_early = True
    ignored_modules = tuple(
        f"botocore.{each}" for each in ("credentials", "configloader", "loaders", "tokens")
    )

    def patch(self, library: Any) -> None:
        self._client = library.BaseClient
        self.patches.wrap(self._client, "_emit_api_params", _save_parameters)
        self.patches.wrap(self._client, "_make_request", _make_request)
        if self.is_replay:
            os.environ.update({**_REPLAY_VARIABLES, **os.environ})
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
