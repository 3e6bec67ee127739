"""An MLflow application needs no edit: its root traces and its pyfuncs are decisions with steps."""

import os
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.cli import shares

START = """
    import os, sqlite3, mlflow, openai, pandas as pd, tracebench
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("e", os.environ["WORLD"] + "/artifacts"))

    def run():
        started = mlflow.start_run()
        open(os.environ["WORLD"] + "/run", "w").write(started.info.run_id)
        return started
"""


@pytest.fixture(autouse=True)
def tracker(empty_database, monkeypatch):
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(empty_database, os.path.abspath('tracker.db'))}"
    )


@pytest.mark.parametrize("line", ["", "tracebench.autolog()"])
def test_a_root_trace_is_one_decision_with_its_user_and_session(ran, provider, line):
    job = ran(
        START
        + f"""
    mlflow.openai.autolog()
    client = openai.OpenAI()

    @mlflow.trace(span_type="TOOL")
    def pay(amount):
        os.system(f"echo {{amount}} >> $WORLD/payments")
        return os.urandom(4).hex()

    @mlflow.trace(span_type="RETRIEVER")
    def search(question):
        return [{{"page_content": os.urandom(4).hex()}}]

    @mlflow.trace
    def think(question):
        prompt = mlflow.genai.load_prompt("prompts:/reply@live").format(question=question, found=search(question))
        return client.chat.completions.create(model="gpt-4o", messages=[{{"role": "user", "content": prompt}}])

    @mlflow.trace
    def answer(who, question):
        mlflow.update_current_trace(metadata={{"mlflow.trace.user": who, "mlflow.trace.session": "talk-1"}})
        with mlflow.start_span("count", "TOOL") as span:
            span.set_outputs(len(question))
        mlflow.log_metric("asked", 1)
        return think(question).choices[0].message.content, pay(5)

    @mlflow.trace
    def streamed(question):
        yield from search(question)

    {line}
    with run():
        for version, who in enumerate(["ann", "bob"], 1):
            mlflow.genai.register_prompt("reply", f"{{version}} " + "{{{{question}}}} {{{{found}}}}")
            mlflow.genai.set_prompt_alias("reply", "live", version)
            answer(who, "Why?")
        list(streamed("What?"))
    """,
        environment={"TRACEBENCH_AUTOLOG": "" if line else "1"},
    )
    [shown] = job.shown("--subject", "bob")
    prefix = "" if version("mlflow").startswith("3.1.") else "tr-"
    assert shown["session"] == "talk-1" and re.fullmatch(prefix + "[0-9a-f]{32}", shown["origin"])
    assert [(each["kind"], each["name"]) for each in shown["steps"]] == [
        ("tool", "count"),
        ("retrieval", "search"),
        ("http", "POST /v1/chat/completions"),
        ("tool", "pay"),
    ]
    assert shown["steps"][2]["request"]["body"]["messages"][0]["content"].startswith("2 Why?")
    job.assert_exact(3)
    assert Path("payments").read_text() == "5\n" * 2 and len(provider.requests) == 2
    assert shares(job.audit(), "reconstructable_pct") == [100] * 3


def test_a_declared_decision_takes_the_place_of_the_traces_around_it_and_inside_it(ran, provider):
    job = ran(
        START
        + """
    from sklearn.dummy import DummyRegressor
    mlflow.openai.autolog()
    with mlflow.start_run():
        mlflow.sklearn.log_model(DummyRegressor().fit([[0]], [4]), name="m", registered_model_name="m", pip_requirements=[])
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", 1)
    model = mlflow.pyfunc.load_model("models:/m@champion")

    @tracebench.decision(subject="who")
    def decide(who):
        for _ in range(2):
            openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])
        lazy = mlflow.sklearn.load_model("models:/m@champion")
        return model.predict(pd.DataFrame([[0]]))[0] + lazy.predict([[0]])[0]

    @mlflow.trace
    def batch(people):
        return [decide(who) for who in people]

    with run():
        decide("ann"), batch(["bob", "cat"])
    """
    )
    assert job.answers() == [8] * 3 and job.assert_exact(3)["steps"] == {"rerun": 6, "from_record": 6}


def test_a_pyfunc_is_one_decision_for_each_row_and_each_row_keeps_its_own_steps(ran, provider):
    job = ran(
        START
        + """
    @mlflow.trace(span_type="TOOL")
    def pay(who):
        return os.system("echo paid >> $WORLD/payments")

    class Agent(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.client, self.database = openai.OpenAI(), sqlite3.connect(os.environ["WORLD"] + "/notes.db")

        def __getstate__(self):  # MLflow 3.1 calls load_context before it saves the model.
            return {}

        @mlflow.trace
        def predict(self, context, model_input, params=None):
            if params["is_shared"]:
                return [len(each) for each, in self.database.execute("select column1 || '-for' || ? from (values (1), (2), (3))", [os.environ["ALL"]])]
            return [self.answer(who) for who in model_input.who]

        def answer(self, who):
            pay(who)
            [note] = self.database.execute("select ? || '-is-ill'", [who]).fetchone()
            return self.client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": note}]).choices[0].message.content

    rows = pd.DataFrame({"who": os.environ["WHO"].split()})
    signature = mlflow.models.infer_signature(rows[:0].astype(str), params={"is_shared": False})
    with mlflow.start_run():
        uri = mlflow.pyfunc.log_model(name="m", python_model=Agent(), pip_requirements=[], signature=signature).model_uri
    model = mlflow.pyfunc.load_model(uri)
    with run():
        model.predict(rows)
        model.predict(rows, params={"is_shared": True})
    """,
        environment={"WHO": "ann-81 bob-82 cat-83", "TRACEBENCH_SUBJECT_COLUMN": "who", "ALL": "-everyone"},
    )
    assert job.kinds() == [["tool", "sql", "http"]] * 3 + [[]] * 3 and not job.holds("-for-everyone")
    assert "ann-81" not in str(job.shown("--subject", "bob-82")) and job.assert_exact(6)
    job.cli.json("erase", "--subject", "ann-81")
    verdict = job.replayed("--attach")
    assert verdict["counts"] == {"exact": 2, "not_replayable": 2} and not job.holds("ann-81")
    assert job.audit()["proof"]["state"] != "failed" and len(provider.requests) == 3
    assert Path("payments").read_text() == "paid\n" * 3


def test_an_agents_stream_is_one_decision_and_so_is_a_call_that_raises(ran, provider):
    job = ran(
        START
        + """
    import contextlib, itertools
    with mlflow.start_run():
        uri = mlflow.pyfunc.log_model(name="m", python_model="agent.py", pip_requirements=[]).model_uri
    model = mlflow.pyfunc.load_model(uri)
    ask = lambda text, who: {"input": [{"role": "user", "content": text}], "context": {"user_id": who}}
    with run():
        model.predict(ask("pay", "ann-81"))
        list(model.predict_stream(ask("pay", "bob-82")))
        with contextlib.closing(model.predict_stream(ask("pay", "cat-83"))) as stream:
            next(stream)
        for call in (model.predict, lambda request: list(model.predict_stream(request))):
            with contextlib.suppress(ValueError):
                call(ask("pay and fail", "dan-84"))
    """,
        agent="""
    import os, uuid, mlflow, openai
    from mlflow.types.responses import ResponsesAgentResponse, ResponsesAgentStreamEvent as Event

    @mlflow.trace(span_type="TOOL")
    def pay():
        return os.system("echo paid >> $WORLD/payments")

    class Agent(mlflow.pyfunc.ResponsesAgent):
        def predict(self, request):
            return ResponsesAgentResponse(output=[each.item for each in self.predict_stream(request)])

        def predict_stream(self, request):
            asked = [{"role": "user", "content": (text := request.input[-1].content)}]
            if "pay" in text:
                pay()
            for chunk in openai.OpenAI().chat.completions.create(model="gpt-4o", messages=asked, stream=True):
                item = self.create_text_output_item(chunk.choices[0].delta.content, str(uuid.uuid4()))
                yield Event(type="response.output_item.done", item=item)
                if "fail" in text:
                    raise ValueError("over the limit of " + os.environ["OPENAI_API_KEY"])

    mlflow.models.set_model(Agent())
    """,
        environment={"TRACEBENCH_SUBJECT_COLUMN": "user_id"},
    )
    _, whole, cut, failed, broken = job.answers()
    assert [each["item"]["content"][0]["text"] for each in whole][:2] == ["answer", "number"]
    assert (len(whole), len(cut), broken[1:]) == (3, 1, [failed])
    assert failed == {"raised": "ValueError", "message": "over the limit of ***"}
    assert [each["ending"] for each in job.shown()] == ["returned"] * 2 + ["stopped"] + ["raised"] * 2
    job.assert_exact(5)
    assert Path("payments").read_text() == "paid\n" * 5
    job.cli.json("erase", "--subject", "dan-84")
    assert job.replayed()["counts"] == {"exact": 3} and not job.holds("dan-84")


def test_a_pyfunc_that_raises_is_one_decision_about_all_its_rows(ran):
    job = ran(
        START
        + """
    class Policy(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return [1 / len(model_input.query("amount > 5"))] * len(model_input)

    with mlflow.start_run():
        uri = mlflow.pyfunc.log_model(name="m", python_model=Policy(), pip_requirements=[]).model_uri
    with run(), tracebench.subjects(["ann", "bob"]):
        try:
            mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"amount": [1, 2]}))
        except ZeroDivisionError:
            print("the job got its error")
    """
    )
    assert "the job got its error" in job.out and job.assert_exact(1)
    assert job.answers() == [{"raised": "ZeroDivisionError", "message": "division by zero"}]
    assert len(job.shown("--subject", "ann")) == len(job.shown("--subject", "bob")) == 1
