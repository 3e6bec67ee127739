"""Runs CPython's own tests of the modules that we wrap: once plainly, and once with each test inside a decision.

Usage: python -m tests.cpython [TEST_MODULE...]. It fails if any test ends differently.
Many builds of Python leave out the `test` package. CPYTHON names a Python of the same minor version that has it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

MODULES = ("test_sqlite3", "test_random", "test_datetime", "test_pathlib")
_LOCATE = "import sys, test.support; print(sys.version_info[:2]); print(test.__path__[0])"


def find_test_package():
    python = os.environ.get("CPYTHON") or sys.executable
    version = "Python {}.{}".format(*sys.version_info)
    advice = f"Name a {version} that has it, as in: make cpython CPYTHON=/path/to/python"
    try:
        found = subprocess.run([python, "-I", "-c", _LOCATE], capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"{python} cannot be run: {error.strerror}")
    lines = found.stdout.splitlines()
    if found.returncode or not any(Path(lines[1]).glob(f"{MODULES[0]}*")):
        sys.exit(f"{python} lacks CPython's `test` package. {advice}")
    if lines[0] != str(sys.version_info[:2]):
        sys.exit(f"{python} has the `test` package of another version. {advice}")
    return lines[1]


def run_tests(package, module, is_captured):
    """Return the ending of each test, by its id, and the number of decisions that were recorded."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("TRACEBENCH_")}
        command = [
            sys.executable,
            Path(__file__).with_name("run_tests.py"),
            json.dumps([package, module, is_captured]),
        ]
        done = subprocess.run(
            command,
            cwd=folder,
            env=variables | {"TRACEBENCH_HOME": f"{folder}/home", "TRACEBENCH_PROVE": "0"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{module} could not be run:\n{done.stderr}")
        print(
            *(line for line in done.stderr.splitlines(True) if line.startswith("TraceBench")), sep="", end=""
        )
        return json.loads(Path(folder, "results.json").read_text())


def compare(package, module):
    """Print a module's counts and each difference. Return whether there was none."""
    (plain, _), (captured, decisions) = (run_tests(package, module, each) for each in (False, True))
    different = [
        name for name in plain | captured if plain.get(name, [None])[0] != captured.get(name, [None])[0]
    ]
    counts = ", ".join(
        f"{count} {ending}" for ending, count in Counter(each[0] for each in plain.values()).items()
    )
    print(
        f"{module}: {len(plain)} tests ({counts}), {decisions} decisions, {len(different)} differ", flush=True
    )
    for name in different:
        print(
            f"  {name}",
            *(
                f"    {label}: {' '.join(results.get(name, ['not run']))}"
                for label, results in (("plain", plain), ("in a decision", captured))
            ),
            sep="\n",
        )
    if decisions != len(plain):
        print("  Each test should have been recorded as one decision.")
    return not different and decisions == len(plain)


if __name__ == "__main__":
    package = find_test_package()
    results = [compare(package, module) for module in sys.argv[1:] or MODULES]
    sys.exit(0 if all(results) else 1)
