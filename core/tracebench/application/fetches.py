"""Finds the lines that take data from a server, a database or a step, in code that runs outside any decision.

Such data is recorded nowhere, since it may be anyone's. The source is searched, because the fetch may have happened before
TraceBench was imported.
"""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType

from tracebench.application.modules import Module
from tracebench.application.usage import Usage
from tracebench.environment.files import is_model_file
from tracebench.evidence.capture_gap import IN_A_STEP, CaptureGap
from tracebench.source.accesses import Access, Scope
from tracebench.source.loaded_files import LoadedFiles
from tracebench.source.statements import name_chain

_CLIENT_PACKAGES = {
    *("requests", "httpx", "httpx2", "urllib3", "aiohttp", "boto3", "botocore", "redis", "pymongo"),
    *("elasticsearch", "sqlalchemy", "openai", "anthropic"),
}
_CLIENT_NAME = re.compile(r"(?:\w*_)?(?:client|session|redis)")
_ALWAYS_FETCHES = re.compile(r"read_sql(?:_query|_table)?|read_database|fetch(?:all|many|one)|urlopen")
_CLIENT_FETCHES = re.compile(
    r"[hm]?get|hgetall|smembers|lrange|post|request|get_object|get_item|get_parameters?|scan|query|search|find"
    r"|find_one|execute|scalars?|create"
)
_FILE_READS = re.compile(r"open|read\w*")
_MOMENTS = {"now": 'time.strftime("%FT%T", time.gmtime())', "today": "datetime.date.today()"}
_DIFFERS_EACH_RUN = re.compile(
    r"uuid[147]|token_(?:hex|urlsafe|bytes)|urandom|now|utcnow|today|strftime|time_ns|getpid|gethostname|check_output"
    r"|listdir|scandir|iterdir|[ir]?glob"
)
_FETCH_INSIDE = "fetch what one decision needs inside that decision, where it is recorded as a step"


def first_fetch(usage: Usage, accesses: Iterable[Access], or_file: bool = False) -> Access | None:
    """Return a call that fetches, among these accesses or in the functions that they call."""
    waiting, entered = list(accesses), set[Scope]()
    for access in waiting:
        if not access.call:
            continue
        if not access.is_discarded and (
            _fetches(usage, access)
            or (or_file and _FILE_READS.fullmatch(access.name) and not _reads_model(usage, access))
        ):
            return access
        for scope in usage.functions_named(access):
            if scope not in entered and not usage.is_step(scope):
                entered.add(scope)
                waiting += scope.accesses
    return None


def accesses_within(scope: Scope, node: ast.AST) -> list[Access]:
    inside = set(ast.walk(node))
    return [each for each in scope.accesses if each.node in inside]


def start_up_gaps(usage: Usage, unrecorded: Collection[str]) -> Iterator[CaptureGap]:
    """Yield a gap if a replay's start-up would have to fetch. An initializer matters only until it has built `unrecorded`."""
    accesses = list(usage.run_at_start_up)
    for scope in usage.initializers:
        built = (each.node.lineno for each in scope.accesses if each.rebinds and each.name in unrecorded)
        last_line = max(built, default=0)
        accesses += (each for each in scope.accesses if each.node.lineno <= last_line)
    if fetch := first_fetch(usage, accesses):
        file, line = usage.line_of(fetch)
        what = f"the data that start-up fetches with {fetch.name}()"
        yield CaptureGap(what=what, fix=_FETCH_INSIDE, file=file, line=line, blocks=True)


def unrepeatable_value_gaps(usage: Usage, module: Module, name: str) -> Iterator[CaptureGap]:
    """Yield a gap if a replay's start-up would give a global another value, as it would a batch's id.

    A statement that also reads files is left alone: it lists files that are stored, such as a folder of prompts.
    """
    nodes = [module.statements[index].node for index in module.binders.get(name, ())]
    calls = [
        each
        for each in usage.run_at_start_up
        if each.call and each.scope.module == module.name
        if any(node.lineno <= each.node.lineno <= (node.end_lineno or 0) for node in nodes)
    ]
    call = next((each for each in calls if _DIFFERS_EACH_RUN.fullmatch(each.name)), None)
    if call and not first_fetch(usage, calls, or_file=True):
        file, line = usage.line_of(call)
        fix = f"read {name} only in a function with @tracebench.step above it"
        yield CaptureGap(
            what=f"{name}, which start-up makes with {call.name}()", fix=fix, file=file, line=line
        )


def numpy_clock_gaps(usage: Usage) -> Iterator[CaptureGap]:
    """NumPy reads the clock from C, where no wrapper sees it. Only the source shows such a read."""
    for access in usage.mentions.get("datetime64", ()):
        match access.call:
            case ast.Call(args=[ast.Constant(value="now" | "today" as moment), *_]):
                file, line = usage.line_of(access)
                what, fix = (
                    f'the result of datetime64("{moment}")',
                    f"replace that text with: {_MOMENTS[moment]}",
                )
                yield CaptureGap(what=what, fix=fix, file=file, line=line, blocks=False)


def cache_info_gaps(usage: Usage) -> Iterator[CaptureGap]:
    """A cache's counts come from earlier decisions, which a replay does not run."""
    for access in usage.mentions.get("cache_info", ()):
        if not usage.functions_named(access):
            file, line = usage.line_of(access)
            yield CaptureGap(
                what="the result of cache_info()", fix=IN_A_STEP, file=file, line=line, blocks=False
            )


def _fetches(usage: Usage, access: Access) -> bool:
    if any(map(usage.is_step, usage.functions_named(access))) or _ALWAYS_FETCHES.fullmatch(access.name):
        return True
    match access.call:
        case ast.Call(args=[ast.Constant(value=str(text)), *_]) if access.name == "execute":
            return text.lstrip().lower().startswith(("select", "with"))
    return bool(_CLIENT_FETCHES.fullmatch(access.name)) and _is_client(usage, access.scope, access.node)


def _reads_model(usage: Usage, access: Access) -> bool:
    """Whether a call names a model's file. That is stored with the application, so a replay can read it again."""
    assert access.call
    nodes, names = [access.call.func, *access.call.args[:1]], set[str]()
    for node in (each for root in nodes for each in ast.walk(root)):
        value = getattr(node, "value", None)
        if isinstance(node, ast.Name) and (bindings := access.scope.bindings.get(node.id)):
            sources = (getattr(each, "value", None) for each in bindings if len(bindings) == 1)
            nodes += (each for each in sources if each and each not in nodes)
        elif isinstance(node, ast.Name):
            value = usage.globals_of(access.scope).get(node.id)
        if isinstance(value, str | PurePath):
            names.add(os.path.basename(value))
    files = [path for path in list(LoadedFiles.current().reads) if os.path.basename(path) in names]
    return bool(files) and all(map(is_model_file, files))


def _is_client(usage: Usage, scope: Scope, node: ast.AST, depth: int = 3) -> bool:
    root, *attributes = name_chain(node) or ("",)
    if root in scope.bindings:
        sources = (
            getattr(each, "value", getattr(each, "context_expr", None)) for each in scope.bindings[root]
        )
        is_named = any(map(_CLIENT_NAME.fullmatch, (root, *attributes[:-1])))
        return is_named or any(
            each and depth and _is_client(usage, scope, each, depth - 1) for each in sources
        )
    value = usage.globals_of(scope).get(root)
    if isinstance(value, ModuleType):
        root = value.__name__
    elif value is not None:
        root = value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__
    return str(root).partition(".")[0] in _CLIENT_PACKAGES
