"""Which of the prompts and models that a run has loaded each decision lists."""

import pytest

pytestmark = pytest.mark.slow

START = """
    import os, pathlib, threading, time
    import mlflow, tracebench

    def load(version):
        return mlflow.genai.load_prompt(f"prompts:/reply/{version}")

    def trace(name, work=lambda: ""):
        time.sleep(0.002)  # A trace's time is in whole milliseconds, and the tests sort by it.
        with mlflow.start_span("ask") as span:
            span.set_inputs({"case": name})
            span.set_outputs(work() + ".")

    def start():
        for version in (1, 2):
            mlflow.genai.register_prompt("reply", f"v{version} " + "{{question}}")
        pathlib.Path(os.environ["WORLD"], "run").write_text((run := mlflow.start_run()).info.run_id)
        return run
"""


def prompts(decision):
    """The versions that a decision lists, each with a `?` if it is in doubt."""
    parts = [each for each in decision["components"]["prompt"] if each["text"]]
    return " ".join(sorted({each["text"][:2] + "?" * ("may not" in each["source"]) for each in parts}))


@pytest.fixture
def job(ran, lab):
    return lambda source: ran(START + source, environment={"MLFLOW_TRACKING_URI": lab.uri})


def test_a_trace_lists_only_its_own_version_or_says_that_it_cannot_tell(job):
    done = job(
        """
    with start():
        for version in (1, 2, 1):
            prompt = load(version)
            trace("in turn")
        first, second = load(1), load(2)
        trace("either")
        trace("formatted", lambda: second.format(question="Why?"))
        trace("read", lambda: first.template)
        trace("loaded", lambda: load(2).name)
    """
    )
    shown = sorted(done.shown(), key=lambda each: each["time"])
    assert list(map(prompts, shown)) == ["v1", "v2", "v1", "v1? v2?", "v2", "v1", "v2"]
    assert "several versions" in done.audit()["components"]["prompt"]["warning"]


def test_whole_decisions_and_a_pyfunc_list_their_own_version_in_threads_too(job):
    done = job(
        """
    @tracebench.step
    def meet():
        return BOTH.wait(60) * 0

    @tracebench.decision
    def inside(version):
        prompt = load(version)
        return meet(), prompt.format(question="Why?")

    @tracebench.decision
    def given(text):
        return text.upper()

    class Replier(mlflow.pyfunc.PythonModel):
        def predict(self, model_input, params=None):
            return [load(each).format(question="Why?") for each in model_input]

    BOTH = threading.Barrier(2)
    with start():
        threads = [threading.Thread(target=inside, args=(version,)) for version in (1, 2)]
        [each.start() for each in threads], [each.join() for each in threads]
        for version in (1, 2):
            given(load(version).format(question="Who?"))
        mlflow.pyfunc.save_model("replier", python_model=Replier(), pip_requirements=[])
        model = mlflow.pyfunc.load_model("replier")
        model.predict([1]), model.predict([2])
    """
    )
    shown = done.shown()
    assert len(shown) == 6
    for each in shown:
        assert prompts(each) == ("v1" if "v1" in str(each["output"]).lower() else "v2")
    whole = [each["id"] for each in shown if "meet" in str(each["steps"])]
    assert [done.replayed("--decision", each)["counts"] for each in whole] == [{"exact": 1}] * 2


def test_a_decision_does_not_list_every_other_customers_model(ran, lab):
    done = ran(
        """
        import os, pathlib, mlflow
        from sklearn.dummy import DummyRegressor

        for number in range(22):
            model = DummyRegressor().fit([[0]], [number])
            mlflow.sklearn.save_model(model, f"m{number}", pip_requirements=[], serialization_format="pickle")
        with mlflow.start_run() as run:
            import scoring
            pathlib.Path(os.environ["WORLD"], "run").write_text(run.info.run_id)
            for number in (18, 19, 20, 21):
                scoring.late(number)
            scoring.early("c7")
        """,
        scoring="""
        import mlflow, tracebench

        MODELS = {f"c{number}": mlflow.sklearn.load_model(f"m{number}") for number in range(18)}

        @tracebench.decision
        def early(customer):
            return MODELS[customer[:]].predict([[0]])[0]  # Only start-up can tell which model that is.

        @tracebench.decision
        def late(number):
            return mlflow.sklearn.load_model(f"m{number}").predict([[0]])[0]
        """,
        environment={"MLFLOW_TRACKING_URI": lab.uri},
    )
    for each in done.shown():
        sources = {part["source"].partition(",")[0] for part in each["components"]["model"]}
        own = f"m{each['output']['value']:.0f}"
        assert {name for name in sources if name[0] == "m"} == {own}
    done.assert_exact(5)
