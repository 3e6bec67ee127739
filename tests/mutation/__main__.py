"""Checks that the tests of the scorer, the verifier and the replay gate can fail.

python -m tests.mutation [MUTANTS_PER_GROUP [SEED [GROUP ...]]]

Each mutant is one changed operator in a copy of the tree. Survivors are printed: some change no behaviour.
"""

import ast
import importlib
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("core", "integrations", "gpu")
SECONDS = 120
# By group: each file with the functions that decide (none named means all), and the tests to run.
GROUPS = {
    "scorer": (
        {f"core/tracebench/scoring/{name}.py": "" for name in ("sufficiency", "drift", "profiles")},
        ["tests/scoring"],
    ),
    "verifier": (
        {
            f"core/tracebench/capsule/{name}.py": ""
            for name in (
                "read/verifier",
                "read/integrity",
                "read/problems",
                "read/contents",
                "read/entries",
                "crypto/envelope",
            )
        },
        [
            "tests/capsule/read/test_second_verifier.py",
            "tests/capsule/read/test_verify.py",
            "tests/capsule/maintain/test_erase.py",
            "tests/replay/test_verdicts.py",
            "-k",
            "not (anywhere or install or bucket or tables)",
        ],
    ),
    "gate": (
        {
            "core/tracebench/capsule/format/verdicts.py": "",
            "core/tracebench/replay/runner.py": "make_verdict attach_verdict findings_of",
            "core/tracebench/replay/batches.py": "_batch _in_part",
            "core/tracebench/capsule/read/proof.py": "",
            "core/tracebench/report/build.py": "gate_report",
        },
        ["tests/replay/test_verdicts.py"],
    ),
    "judge": (
        {
            "gpu/tracebench_torch/replay/judge.py": "_first_difference _choice _compare",
            "gpu/tracebench_torch/replay/fit.py": "",
        },
        ["tests/torch_adapter/replay/test_judging.py", "tests/torch_adapter/replay/test_fitting.py"],
    ),
}
_PAIRS = [
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.And, ast.Or),
    (ast.Add, ast.Sub),
]
SWAPS = {**dict(_PAIRS), **{new: old for old, new in _PAIRS}}
NAMES = {"all": "any", "any": "all", "min": "max", "max": "min"}


def changes(node):
    """Each is a field of the node, and another value for it."""
    match node:
        case ast.Compare(ops=[first, *rest]) if type(first) in SWAPS:
            yield "ops", [SWAPS[type(first)](), *rest]
        case ast.BoolOp(op=op) | ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in SWAPS:
            yield "op", SWAPS[type(op)]()
        case ast.UnaryOp(op=ast.Not()):
            yield "operand", ast.UnaryOp(ast.Not(), node.operand)
        case ast.If(test=test) if not any(isinstance(each, ast.NamedExpr) for each in ast.walk(test)):
            yield "test", ast.Constant(False)
        case ast.Constant(value=bool()):
            yield "value", not node.value
        case ast.Call(func=ast.Name(id=name)) if name in NAMES:
            yield "func", ast.Name(NAMES[name])


def mutants(file, functions):
    """Each is the file, a description, and the new source."""
    tree = ast.parse(Path(file).read_text())
    bodies = [
        statement
        for each in ast.walk(tree)
        if isinstance(each, ast.FunctionDef) and (not functions or each.name in functions.split())
        for statement in each.body
    ]
    for node in dict.fromkeys(node for statement in bodies for node in ast.walk(statement)):
        for field, value in changes(node):
            before, original = ast.unparse(node).split("\n")[0], getattr(node, field)
            setattr(node, field, value)
            after = ast.unparse(node).split("\n")[0]
            yield file, f"{file}:{node.lineno}: {before[:90]}  ->  {after[:90]}", ast.unparse(tree)
            setattr(node, field, original)


def tests_pass(tests):
    if (child := os.fork()) == 0:
        signal.alarm(SECONDS)
        os.dup2(os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        code = sys.modules["pytest"].main(["-xq", "--tb=line", "--basetemp=scratch", *tests])
        sys.stdout.flush()
        os._exit(code)
    return os.waitpid(child, 0)[1] == 0


def run_group(name, count, seed):
    files, tests = GROUPS[name]
    # Libraries are loaded once. The product is not, so that each child loads its own mutant.
    for library in (
        "pytest",
        "hypothesis.strategies",
        "pydantic.main",
        "typer",
        *["torch"] * (name == "judge"),
    ):
        importlib.import_module(library)
    if not tests_pass(tests):
        sys.exit(f"{name}: the tests fail with no mutant\n{Path('pytest.log').read_text()}")
    every = [mutant for file, functions in files.items() for mutant in mutants(file, functions)]
    chosen, killed = random.Random(seed).sample(every, min(count, len(every))), 0
    for file, description, source in chosen:
        original = Path(file).read_text()
        rewrite(file, source)
        if tests_pass(tests):
            print(f"survived {description}", flush=True)
        else:
            killed += 1
        rewrite(file, original)
    print(f"{name}: killed {killed} of {len(chosen)}, drawn from {len(every)}", flush=True)


def rewrite(file, source):
    Path(file).write_text(source)
    Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)


def main(count="20", seed="0", *groups):
    with tempfile.TemporaryDirectory() as copy:
        for folder in (*SOURCES, "tests", "examples"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        os.chdir(copy)
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        sys.path[:0] = [os.path.join(copy, folder) for folder in ("", *SOURCES)]
        sys.dont_write_bytecode = False
        del sys.modules["tests"], sys.modules["tests.mutation"]
        for name in groups or GROUPS:
            run_group(name, int(count), int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
