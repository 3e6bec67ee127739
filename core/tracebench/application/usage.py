"""Joins the accesses of an application's modules, to tell which values may change after start-up and how they are read.

Functions are matched with their callers by name alone. That finds too many links and never too few, so a doubt ends in a
gap and not in a wrong record.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import CodeType, ModuleType

from tracebench.application.modules import StepLines
from tracebench.application.slices import Slice
from tracebench.source.accesses import CONSTRUCTORS, RESULT, Access, Reading, Scope, Slot, scopes_of
from tracebench.source.loaded_files import LoadedFiles, user_modules
from tracebench.source.ownership import SCRIPT, canonical_name, is_user_object, user_module_file
from tracebench.source.statements import first_line, last_name, name_chain
from tracebench.steps.callers import SourceLine, source_line
from tracebench.steps.functions import application_object_ids

_PLAIN_DECORATORS = {"staticmethod", "classmethod", "property", "cached_property", "decision", "trace"}
_PLAIN_DECORATORS |= {"cache", "lru_cache", "cached", "cachedmethod", "ttl_cache"}
"""These pass a call's arguments on as they are, and register nothing."""
_INTROSPECTION = {"globals", "vars", "__dict__"}


@lru_cache(maxsize=512)
def _scopes(module: str, source: bytes) -> list[Scope]:
    try:
        return scopes_of(module, ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _related_sources(code: Slice) -> Iterator[tuple[str, str, bytes]]:
    """Yield the name, file and source of the slice's modules, and of the others that may import one of them."""
    yield from ((name, each.file, each.source) for name, each in code.modules.items() if each.file)
    names = [name.rpartition(".")[2].encode() for name in code.modules]
    for name, file in {
        canonical_name(each.__name__): user_module_file(each) for each in user_modules()
    }.items():
        source = LoadedFiles.current().source_of(file) if file and name not in code.modules else None
        if file and source and (name == SCRIPT or any(each in source for each in names)):
            yield name, file, source


class Usage:
    """How an application's code uses each holder, by its name. `nested` are the functions that were recorded as values."""

    def __init__(self, code: Slice, decision: CodeType | None, nested: Iterable[CodeType], steps: StepLines):
        self._code, self._files = code, dict[str, str]()
        self._included_lines = {
            (module.name, line)
            for module, each in code.statements()
            for line in range(first_line(each.node), (each.node.end_lineno or 0) + 1)
        }
        self.scopes: list[Scope] = []
        for name, file, source in _related_sources(code):
            self._files[name] = file
            self.scopes += _scopes(name, source)
        functions = [each for each in self.scopes if each.outer]
        self.functions: defaultdict[str, list[Scope]] = defaultdict(list)
        """By name. A class's name leads to its constructors."""
        for each in functions:
            self.functions[each.owner.name if each.owner and each.name in CONSTRUCTORS else each.name].append(
                each
            )
        self._steps = {
            each for each in functions if first_line(each.node) in steps.get(self._files[each.module], ())
        }
        self._step_names = {each.name for each in self._steps}
        self.decision = next(self._scopes_of([decision] if decision else []), None)

        top_level = [access for each in self.scopes if not each.outer for access in each.accesses]
        self.run_at_start_up = [each for each in top_level if self._is_included(each.scope, each.node.lineno)]
        """The top-level accesses that a replay runs."""
        self.initializers = [each for _, name, _ in code.initializers for each in self.functions[name]]
        called = (self.functions[each.name] for each in self.run_at_start_up if not _is_only_named(each))
        starting = self._reach(
            [*(each for scopes in called for each in scopes), *self.initializers], _is_called
        )
        entries = [each for each in functions if each not in starting and self._is_entry(each)]
        replayed = self._reach([*entries, *self._scopes_of([*filter(None, [decision]), *nested])])
        in_steps = self._reach([], start_inside=self._steps) - replayed
        late = [each for each in top_level if self._is_late(each)]
        called_late = (scope for each in late for scope in self.functions[each.name])
        others = set(functions) - starting - self._unnamed_methods(replayed, top_level)
        later = self._reach([*called_late, *replayed, *others]) | self._steps | (in_steps - starting)

        self.mentions = _by_name(access for each in replayed for access in each.accesses)
        """The accesses of the code that a replayed decision may run."""
        self._start_up_mentions = _by_name(
            [*self.run_at_start_up, *(a for s in starting for a in s.accesses)]
        )
        self.changed_slots = self._changed_slots()
        accesses = [*late, *(access for each in later for access in each.accesses)]
        self._writers = _by_name(each for each in accesses if each.is_shared and self._is_write(each))
        self._starting, self._replayed, self._in_steps = starting, replayed, in_steps
        self.is_introspective = any(each in self.mentions for each in _INTROSPECTION)
        """Whether the replayed code may read a holder without naming it."""

    def _scopes_of(self, codes: Iterable[CodeType]) -> Iterator[Scope]:
        for code in codes:
            yield from (
                each for each in self.functions[code.co_name] if first_line(each.node) == code.co_firstlineno
            )

    def _is_included(self, scope: Scope, line: int) -> bool:
        return (scope.module, line) in self._included_lines

    def _is_late(self, access: Access) -> bool:
        """Whether a top-level access comes after start-up, or is in the loop that makes the decisions."""
        name, is_global = access.scope.module, access.rebinds and isinstance(access.node, ast.Name)
        module = self._code.modules.get(name) or (self._code.read(name) if name == SCRIPT else None)
        is_relevant = name in self._code.modules or not is_global
        return bool(module and is_relevant and access.node.lineno >= module.start_up_end)

    def _is_entry(self, scope: Scope) -> bool:
        """Whether a decision may run a function without naming it, as from a list of rules or through a library."""
        if scope.outer and scope.outer.outer:
            return False
        if not self._is_included(scope, _last_line(scope)) or scope.name in CONSTRUCTORS:
            return False
        owner = scope.owner
        return not owner or bool(
            owner.bases or set(scope.decorators) - _PLAIN_DECORATORS or scope.name[:2] == "__"
        )

    def _unnamed_methods(self, replayed: set[Scope], top_level: list[Access]) -> set[Scope]:
        """Return the methods that run only if one of the functions names them, such as an unpickled model's `fit`.

        An object that is made outside a decision may be handed to a framework, which calls methods that no code names.
        """
        accesses = [(scope, each) for scope in self.scopes for each in scope.accesses]
        if any(each.name == "getattr" and not _has_constant_name(each) for _, each in accesses):
            return set()
        made = {each.name for scope, each in accesses if each.call and scope not in replayed}
        classes = (each for scope in self.scopes if scope.owner for each in scope.owner.bases)
        made.update(map(last_name, classes))
        named = {each.name for each in top_level}
        files = set(filter(None, map(user_module_file, user_modules()))) - set(self._files.values())
        elsewhere = b"".join(filter(None, map(LoadedFiles.current().source_of, files)))
        return {
            each
            for each in self.scopes
            if each.owner
            and not (each.owner.bases or each.decorators or each.name.startswith("__"))
            and not (each.owner.name in made or each.name in named or f".{each.name}".encode() in elsewhere)
        }

    def _reach(
        self,
        seeds: Iterable[Scope],
        is_link: Callable[[Access], bool] | None = None,
        start_inside: Iterable[Scope] = (),
    ) -> set[Scope]:
        """Return the `seeds` and the functions that they name. A step is entered only if it is in `start_inside`."""
        reached: set[Scope] = set()
        waiting = [*start_inside, *(each for each in seeds if each not in self._steps)]
        while waiting:
            if (scope := waiting.pop()) in reached:
                continue
            reached.add(scope)
            linked = [
                each for a in scope.accesses if not is_link or is_link(a) for each in self.functions[a.name]
            ]
            if not is_link:
                linked += self._inner_functions(scope)
            waiting += (each for each in linked if each not in self._steps)
        return reached

    def _inner_functions(self, scope: Scope) -> Iterator[Scope]:
        yield from scope.inner
        if scope.owner and any(each.name == "getattr" for each in scope.accesses):
            yield from (each for each in self.scopes if each.owner is scope.owner)

    def _changed_slots(self) -> set[Slot]:
        """Find the local variables and results whose objects are changed, directly or by a function that gets them."""
        changed: set[Slot] = set()
        uses = [
            (slots, access)
            for scope in self.scopes
            for access in scope.accesses
            if (access.changes or access.flows_to) and (slots := _slots_of(access))
        ]
        while new := {
            slot
            for slots, access in uses
            if access.changes or not changed.isdisjoint(access.flows_to)
            for slot in slots - changed
        }:
            changed |= new
        return changed

    def _is_write(self, access: Access) -> bool:
        is_changed = access.changes or not self.changed_slots.isdisjoint(access.flows_to)
        return access.rebinds or (is_changed and not access.call)

    def functions_named(self, access: Access) -> list[Scope]:
        """Return the functions that an access may name. Unlike `functions`, it knows that `json.load` is not the user's."""
        named = self.functions.get(access.name, [])
        if not named or isinstance(access.node, ast.Name):
            return [each for each in named if not each.owner or each.name in CONSTRUCTORS]
        root, *attributes = name_chain(access.node) or ("",)
        is_local = root in access.scope.bindings or not root
        value = None if is_local else self.globals_of(access.scope).get(root)
        if isinstance(value, ModuleType):
            return named if user_module_file(value) else []
        if len(attributes) == 1 and isinstance(value, dict | list | set | str) and not is_user_object(value):
            return []
        return named if value is None and not is_local else [each for each in named if each.owner]

    def is_step(self, function: Scope) -> bool:
        return function in self._steps

    def writers(self, name: str) -> list[Access]:
        """Return the accesses that may rebind or change a holder after start-up."""
        return self._writers.get(name, [])

    def readers(self, name: str, value: object) -> list[Access]:
        """Return the accesses by which a replayed decision may depend on a value."""
        return [
            each
            for each in self.mentions.get(name, ())
            if each.reading and not isinstance(value, each.blind_for) and not self._is_for_step(each, value)
        ]

    def _is_for_step(self, access: Access, value: object) -> bool:
        """A step's request leaves out `self` and the application's own objects, so only the step reads those."""
        if access.receiver not in self._step_names:
            return False
        is_global = self.globals_of(access.scope).get(access.name) is value
        return access.reading is Reading.ATTRIBUTE or (is_global and bool(application_object_ids([value])))

    def is_read_by_start_up(self, name: str) -> bool:
        mentions = self._start_up_mentions.get(name, ())
        return any(each.reading is Reading.WHOLE and not each.blind_for for each in mentions)

    def is_named_at_start_up(self, function: str) -> bool:
        """Whether start-up hands a function on, as to a list of rules, so that its callers are unknown."""
        return any(each.reading and not each.call for each in self._start_up_mentions.get(function, ()))

    def is_also_start_up(self, access: Access) -> bool:
        return access.scope in self._starting

    def is_replayed(self, access: Access) -> bool:
        return access.scope in self._replayed

    def is_in_step(self, access: Access) -> bool:
        return access.scope in self._in_steps or access.receiver in self._step_names

    def passes_arguments_on(self, scope: Scope) -> bool:
        """A decision's arguments are recorded below its outer decorators, so those do not count."""
        return _PLAIN_DECORATORS.issuperset(scope.decorators[-1 if scope is self.decision else 0 :])

    def line_of(self, access: Access) -> SourceLine:
        return source_line(access.scope.module, self._files[access.scope.module], access.node.lineno)

    def globals_of(self, scope: Scope) -> dict[str, object]:
        return getattr(sys.modules.get(scope.module), "__dict__", {})


def _last_line(scope: Scope) -> int:
    return getattr(scope.node, "end_lineno", 0)


def _has_constant_name(getattr_use: Access) -> bool:
    return bool(
        getattr_use.call and any(isinstance(each, ast.Constant) for each in getattr_use.call.args[1:2])
    )


def _is_called(access: Access) -> bool:
    return access.call is not None


def _is_only_named(access: Access) -> bool:
    return not (access.call or access.is_decorator)


def _by_name(accesses: Iterable[Access]) -> dict[str, list[Access]]:
    grouped: dict[str, list[Access]] = {}
    for each in sorted(accesses, key=lambda each: (each.scope.module, each.node.lineno)):
        grouped.setdefault(each.name, []).append(each)
    return grouped


def _slots_of(access: Access) -> set[Slot]:
    """Return the variables whose object an access changes or hands on."""
    scope, name = access.scope, access.name
    if access.call:
        return {(name, RESULT)}
    if (
        not isinstance(access.node, ast.Name)
        or access.rebinds
        or (scope.outer and name not in scope.bindings)
    ):
        return set()
    if name in scope.positional:
        return {(scope.name, name), (scope.name, scope.positional.index(name))}
    return {(scope.name, name)}
