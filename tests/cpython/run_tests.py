"""Runs one module of CPython's tests in this process, and writes how each test ended to `results.json`."""

import importlib.util
import json
import random
import sys
import unittest
from pathlib import Path
from queue import SimpleQueue

package, module, is_captured = json.loads(sys.argv.pop())


def import_test_package():
    """Import only `test` from the other Python, and none of its standard library."""
    spec = importlib.util.spec_from_file_location("test", f"{package}/__init__.py")
    sys.modules["test"] = importlib.util.module_from_spec(spec)
    importlib.import_module("test.support").use_resources = []  # No network, and no long tests.


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


class Endings(unittest.TestResult):
    """Keeps how each test ended, with the last lines of its traceback."""

    def __init__(self):
        super().__init__()
        self.by_test = {}

    def startTest(self, test):
        random.seed(0)
        self.errors, self.failures, self.skipped = [], [], []

    def stopTest(self, test):
        ending = ["skipped" if self.skipped else "passed"]
        if problems := self.errors + self.failures:
            ending = ["raised" if self.errors else "failed", *problems[0][1].splitlines()[-4:]]
        self.by_test[f"{test.id()} #{len(self.by_test)}"] = ending


waiting = SimpleQueue()
"""Hands each test to its decision. As an argument or in a list, the test would be stored with every decision."""


def run_waiting_test():
    test, result = waiting.get()
    type(test).run(test, result)


def run_all(run_test):
    import_test_package()
    tests = unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")
    # We wrap nothing in the pure-Python `datetime`.
    cases = [each for each in cases_in(tests) if not type(each).__name__.endswith("_Pure")]
    for test in cases:
        test.run = lambda result, test=test: (waiting.put((test, result)), run_test())
    return unittest.TestSuite(cases).run(Endings()).by_test


if is_captured:
    import tracebench

    tracebench.autolog()
    with tracebench.record() as recorder:
        endings = run_all(tracebench.decision(run_waiting_test))
    decisions = recorder.capsule.decisions
else:
    endings, decisions = run_all(run_waiting_test), 0
Path("results.json").write_text(json.dumps([endings, decisions]))
