"""Lists the nested functions and the imports of compiled code."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from types import CodeType

DYNAMIC_IMPORTS = {"import_module", "__import__"}  # Code that uses one of these names may import any module.


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all the functions and classes inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from nested_code(inner)


def imports_in(code: CodeType, package: str) -> Iterator[tuple[str, str | None]]:
    """Yield `(module, None)` for each `import module` at any depth, and `(module, name)` for `from module import name`."""
    for each in nested_code(code):
        if dis.opmap["IMPORT_NAME"] not in each.co_code[::2]:  # Disassembling is slow.
            continue
        operations = [op for op in dis.get_instructions(each) if op.opname != "EXTENDED_ARG"]
        for level, names, op in zip(operations, operations[1:], operations[2:], strict=False):
            if op.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    module = resolve_name("." * level.argval + op.argval, package)
                    yield from ((module, name) for name in names.argval or [None])
