"""Code that a decision finds by a computed name, in a pickle or by an import, is sealed too."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from tracebench.source.ownership import is_user_file

MODEL = """
    import numpy

    class Model:
        def fit(self):
            self.weights, self.classes_ = [numpy.array([2])], numpy.array([5, 7])
            return self

        def predict(self, amount):
            return int(self.classes_[int(self.weights[0][0] < amount)])
"""


def pickled(folder, source, statement):
    """Train in another process, so that no code of the job names the class. Return the pickle's path."""
    (folder / "own.py").write_text(source.replace("\n    ", "\n"))
    subprocess.run([sys.executable, "-c", f"import pickle, own; {statement}"], cwd=folder, check=True)
    return str(folder / "model.pkl")


def test_code_in_a_pickle_or_under_a_computed_name_replays_in_every_decision(ran):
    job = ran(
        r"""
        from importlib import import_module as find
        import pickle, pkgutil, pydoc, sys, tracebench
        import early, rules, settings, shim

        class Limits:
            def __init__(self):
                self.most, self.spare = 3, 9

        settings.LIMITS = Limits()

        @tracebench.decision
        def decide(how, module, name):
            if how == "pickle":
                return pickle.loads(f"c{module}\n{name}\n)R.".encode()).limit
            if how == "import":
                return getattr(find(module), name)
            found = pydoc.locate(f"{module}.{name}") if how == "locate" else pkgutil.resolve_name(f"{module}:{name}")
            return found(settings.LIMITS) + settings.LIMITS.most

        for _ in range(2):
            for module, name in ("rules", "Low"), ("rules", "High"), ("lazy", "Rule"), ("__main__", "Old"), ("was", "Mid"):
                decide("pickle", module, name)
            decide("import", "early", "RATE"), decide("import", "plugins.late", "RATE")
            decide("locate", "located", "rule"), decide("resolve", "resolved", "rule")
        """,
        {"plugins/__init__.py": "", "plugins/late.py": "RATE = 6"},
        rules="class Low: limit = 1\nclass High: limit = 2\nclass Mid: limit = 8\nclass Moved: limit = 4",
        lazy="class Rule: limit = 3",
        shim="import sys, rules\nsys.modules['__main__'].Old = rules.Moved\nsys.modules['was'] = rules",
        early="RATE = 5",
        settings="LIMITS = None",
        located="def rule(limits): return limits.spare",
        resolved="def rule(limits): return 7",
    )
    assert job.answers() == [1, 2, 3, 4, 8, 5, 6, 12, 10] * 2 and job.audit()["gaps"] == []
    job.assert_exact(18)


def test_a_cached_model_of_ones_own_keeps_its_fields_and_its_unused_fit_is_no_gap(ran, tmp_path):
    path = pickled(tmp_path, MODEL, "pickle.dump(own.Model().fit(), open('model.pkl', 'wb'))")
    job = ran(
        f"""
        import functools, joblib, pickle, tracebench
        import own

        @functools.cache
        def load():
            return joblib.load({path!r})

        @functools.cache
        def load_by_hand():
            path = {path!r}
            with open(path, "rb") as file:
                return pickle.load(file)

        @tracebench.decision
        def decide(amount):
            return load().predict(amount) + load_by_hand().predict(0)

        [decide(amount) for weights, amount in enumerate((1, 3, 4))]
        """,
        own=MODEL,
    )
    assert job.answers() == [10, 12, 12] and job.audit()["gaps"] == []
    job.assert_exact(3)


def test_a_first_hit_has_the_fields_of_a_class_that_the_decision_never_names(ran):
    job = ran(
        """
        import cachetools, own, tracebench

        rules = cachetools.LRUCache(2)
        own.fill(rules)

        @tracebench.decision
        def decide(amount):
            return rules["rule"].allows(amount)

        decide(1), decide(5)
        """,
        own="""
        import threading

        class Rule:
            def allows(self, amount):
                with self.lock:
                    return amount < self.most

        def fill(rules):
            rules["rule"] = rule = Rule()
            rule.most, rule.lock = 4, threading.Lock()
        """,
    )
    assert job.answers() == [True, False]
    job.assert_exact(2)


def test_code_that_is_run_by_its_path_and_a_caches_counts_are_gaps(ran):
    job = ran(
        """
        import functools, importlib.util, tracebench

        double = functools.cache(lambda amount: amount * 2)

        @tracebench.decision
        def decide():
            spec = importlib.util.spec_from_file_location("rule", "rule.py")
            spec.loader.exec_module(rule := importlib.util.module_from_spec(spec))
            return double(rule.LIMIT), double.cache_info().hits

        decide()
        """,
        rule="LIMIT = 1",
    )
    assert {(each["what"], each["line"]) for each in job.audit()["gaps"]} == {
        ("a file of code that was run without being imported", 9),
        ("the result of cache_info()", 10),
    }


def test_an_installed_command_is_not_the_users_code():
    scripts = Path(sysconfig.get_path("scripts"))
    assert not is_user_file(str(scripts / "uvicorn")) and is_user_file(str(scripts / "job.py"))
