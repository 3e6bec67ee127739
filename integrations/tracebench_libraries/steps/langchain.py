"""Records the calls of LangChain's tools, retrievers and vector stores as steps. A replay runs only their callbacks."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any
from uuid import UUID

from tracebench.adapter.steps import StepInstrumentor, StepRequest, UnrecordedStep, draw_wrapper, step_wrapper

_TOOL = ("_run", "_arun")
_RETRIEVER = ("_get_relevant_documents", "_aget_relevant_documents")
_SEARCHES = (
    "similarity_search",
    "similarity_search_with_score",
    "similarity_search_by_vector",
    "similarity_search_with_relevance_scores",
    "max_marginal_relevance_search",
)
_STORE = (*_SEARCHES, *(f"a{each}" for each in _SEARCHES))
_PLUMBING = ("run_manager", "config", "callbacks")


def _arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        **({"input": args[0] if len(args) == 1 else args} if args else {}),
        **{name: each for name, each in kwargs.items() if name not in _PLUMBING},
    }


def _tool_request(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
    """Leave out the arguments that LangGraph injects, such as the whole state."""
    arguments = _arguments_of(args, kwargs)
    changeable = {name: each for name, each in arguments.items() if isinstance(each, dict | list | set)}
    if hasattr(tool, "_filter_injected_args"):
        return StepRequest(tool.name, tool._filter_injected_args(arguments), changeable=changeable)
    # LangChain 0.3 has only the schema that the model sees.
    injected = tool.args.keys() - getattr(tool.tool_call_schema, "model_fields", tool.args).keys()
    return StepRequest(
        tool.name,
        {name: each for name, each in arguments.items() if name not in injected},
        changeable=changeable,
    )


def _retriever_request(retriever: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
    return StepRequest(retriever.get_name(), _arguments_of(args, kwargs))


def _search_request(name: str, store: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
    return StepRequest(name, _arguments_of(args, kwargs))


def _refuse(*_: Any, **__: Any) -> Any:
    raise UnrecordedStep("an index is not kept, so it can be searched only as it was recorded")


class LangchainSteps(StepInstrumentor):
    """A replay does not rebuild a retriever or a vector store. It uses the recorded passages."""

    versions = "langchain-core>=0.3,<2"

    def patch(self, library: Any) -> None:
        self._bases: dict[type, tuple[str, ...]] = {}
        self.patches.when_imported("langchain_core.tools.base", self._watch_tools)
        self.patches.when_imported("langchain_core.retrievers", self._watch_retrievers)
        self.patches.when_imported("langchain_core.vectorstores.base", self._watch_stores)
        self.patches.when_imported("langchain_core.utils.uuid", self._watch_ids)

    def _watch(self, base: type, names: tuple[str, ...], kind: Any, request: Callable[[str], Any]) -> None:
        self._bases[base] = names
        wrappers = {
            name: step_wrapper(kind, request(name), is_async=name.lstrip("_").startswith("a"))
            for name in names
        }
        self.patches.wrap_in_subclasses(base, wrappers)

    def _watch_tools(self, module: Any) -> None:
        self._watch(module.BaseTool, _TOOL, "tool", lambda _: _tool_request)

    def _watch_retrievers(self, module: Any) -> None:
        self._watch(module.BaseRetriever, _RETRIEVER, "retrieval", lambda _: _retriever_request)
        # Its own async method, and one that a subclass has, must be the same step.
        self.patches.wrap(
            module.BaseRetriever, _RETRIEVER[1], step_wrapper("retrieval", _retriever_request, is_async=True)
        )

    def _watch_stores(self, module: Any) -> None:
        self._watch(
            module.VectorStore,
            _STORE,
            "retrieval",
            lambda name: partial(_search_request, name.removeprefix("a")),
        )
        for name in vars(module.VectorStore).keys() & _STORE:
            request = partial(_search_request, name.removeprefix("a"))
            self.patches.wrap(
                module.VectorStore, name, step_wrapper("retrieval", request, is_async=name.startswith("a"))
            )
        if self.is_replay:  # Filling an index at start-up would call an embedding model.
            self.patches.wrap_in_subclasses(
                module.VectorStore, dict.fromkeys(("add_texts", "add_documents"), lambda *_: [])
            )

    def _watch_ids(self, module: Any) -> None:
        self.patches.wrap(module, "_uuid_utils_uuid7", draw_wrapper("uuid", "uuid7", False, str, UUID))

    def _base_of(self, cls: type) -> type | None:
        return next((base for base in self._bases if base in cls.__mro__), None)

    def step_functions(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type):
            base = self._base_of(value)
            return [vars(value)[name] for name in self._bases[base] if name in vars(value)] if base else ()
        is_tool = (base := self._base_of(type(value))) and self._bases[base] is _TOOL
        return filter(None, (getattr(value, name, None) for name in ("func", "coroutine"))) if is_tool else ()

    def describe(self, value: Any) -> dict[str, Any] | None:
        base = self._base_of(type(value))
        if base is None or self._bases[base] is _TOOL:
            return None
        return {"retriever": value.get_name()} if self._bases[base] is _RETRIEVER else {}

    def stand_in(self, description: dict[str, Any]) -> Any:
        if "retriever" in description:

            class RecordedRetriever(import_module("langchain_core.retrievers").BaseRetriever):  # type: ignore[misc]
                def _get_relevant_documents(self, query: str, *, run_manager: Any, **kwargs: Any) -> Any:
                    _refuse()

            return RecordedRetriever(name=description["retriever"])
        methods = {**dict.fromkeys(_SEARCHES, _refuse), "from_texts": _refuse}
        return type("RecordedStore", (import_module("langchain_core.vectorstores").VectorStore,), methods)()
