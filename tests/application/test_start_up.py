"""What is sealed of an application, and how it starts again with its checkout gone."""

from pathlib import Path

import pytest

from tests.support.cli import shares, states


def test_a_script_with_no_guard_neither_trains_nor_runs_its_batch_again(ran):
    job = ran(
        """
        import csv, json, os, sqlite3, sys
        import pandas as pd, tracebench
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        with open(os.environ["WORLD"] + "/starts", "a") as starts:
            starts.write("x")
        past = pd.read_csv("past.csv")
        scaler = StandardScaler().fit(past[["income"]].values)
        model = LogisticRegression().fit(scaler.transform(past[["income"]].values), past.repaid)
        with open("config.json") as stream:
            CONFIG = json.load(stream)
        with open("people.csv") as stream:
            people = list(csv.DictReader(stream))
        cursor = sqlite3.connect(":memory:").cursor()
        cursor.execute("create table incomes (who, income)")
        cursor.executemany("insert into incomes values (:who, :income)", people)

        @tracebench.decision(subject="who")
        def decide(who):
            [(income,)] = cursor.execute("select income from incomes where who = ?", [who])
            chance = model.predict_proba(scaler.transform([[float(income)]]))[0, 1]
            return CONFIG["labels"][int(chance > CONFIG["threshold"])], model.classes_.tolist()

        for person in people:
            decide(person["who"])
        """,
        {
            "past.csv": "who,income,repaid\nold-timer,1,0\nb,2,0\nc,8,1\nd,9,1\n",
            "people.csv": "who,income\nann-81,1\nbob-82,9\n",
            "config.json": '{"threshold": 0.5, "labels": ["declined", "approved"], "owner": "risk-team"}',
        },
    )
    assert [each[0] for each in job.answers()] == ["declined", "approved"] and job.kinds() == [
        ["sql", "model"]
    ] * 2
    assert job.assert_exact(2)["steps"] == {"rerun": 2, "from_record": 2}
    assert Path("starts").read_text() == "x" and shares(job.audit()) == [100] * 3
    job.cli.json("erase", "--subject", "ann-81")
    assert job.holds("risk-team") and not job.holds("old-timer") and not job.holds("ann-81")


@pytest.mark.parametrize("line", ["", "tracebench.autolog()"])
def test_the_source_is_sealed_as_it_was_imported(ran, line):
    job = ran(
        f"""
        import pathlib, tracebench
        from shop.rules import decide
        {line}
        pathlib.Path("shop/rules.py").write_text("raise SystemExit")
        pathlib.Path("shop/limits.py").write_text("LIMIT = 'edited'")
        decide(1), decide(50)
        """,
        {
            "shop/__init__.py": "",
            "shop/limits.py": "import pathlib\nLIMIT = 10\nPROMPT = pathlib.Path(__file__).with_name('prompt.txt').read_text()",
            "shop/prompt.txt": "Too much: {}",
            "shop/late.py": "def word(): return 'late'",
            "shop/rules.py": """
                import tracebench
                from . import limits

                @tracebench.decision
                def decide(amount):
                    if amount > limits.LIMIT:
                        import importlib
                        return limits.PROMPT.format(importlib.import_module("shop.late").word())
                    return "fine"
            """,
        },
        {"TRACEBENCH_AUTOLOG": "" if line else "1"},
    )
    assert job.answers() == ["fine", "Too much: late"]
    job.assert_exact(2)
    assert states(job.audit())["prompt"] == "preserved"


def test_a_threshold_or_a_model_that_is_reloaded_is_that_of_each_decision(ran):
    job = ran(
        """
        import json, os, pathlib, tracebench
        from sklearn.dummy import DummyRegressor

        class Limits:
            most = 1

        state, changed, count = {"model": DummyRegressor().fit([[0]], [1])}, 0, 0

        def config():
            global changed, settings
            if (now := os.path.getmtime("config.json")) != changed:
                changed, settings = now, json.loads(pathlib.Path("config.json").read_text())
            return settings

        @tracebench.decision
        def decide():
            global count
            count += 1
            return count, config()["word"], Limits.most, state["model"].predict([[0]])[0], os.environ["MODE"]

        decide(), decide()
        pathlib.Path("config.json").write_text('{"word": "sec' + 'ond"}')
        state["model"], Limits.most, os.environ["MODE"] = DummyRegressor().fit([[0]], [2]), 7.5, "la" + "x"
        decide(), decide()
        """,
        {"config.json": '{"word": "first"}'},
        {"MODE": "strict"},
    )
    assert job.answers()[1:3] == [[2, "first", 1, 1, "strict"], [3, "second", 7.5, 2, "lax"]]
    numbers = [each["numbers"] for each in job.shown()]
    assert [(each["count"], each["Limits.most"]) for each in numbers] == [(0, 1), (1, 1), (2, 7.5), (3, 7.5)]
    job.assert_exact(4)
    assert job.replayed("--decision", job.shown()[3]["id"])["verdict"] == "exact"


LOOKS_UP = """
    import json, tracebench

    CUSTOMERS = json.load(open("customers.json"))

    {decorator}
    def income(who):
        return CUSTOMERS[who]

    @tracebench.decision(subject="who")
    def decide(who):
        return income(who) > 3

    decide(min(CUSTOMERS))
"""


def test_data_that_start_up_reads_is_a_digest_and_a_gap_unless_it_is_listed_or_behind_a_step(
    ran, tmp_path, monkeypatch
):
    files = {"customers.json": '{"ann-81": 5, "bob-82": 1}'}
    job = ran(LOOKS_UP.format(decorator=""), files)
    assert shares(job.audit()) == [0] * 3 and not job.holds("bob-82")
    [finding] = job.replayed()["findings"]
    assert "customers.json (sha256:" in finding["reason"] and finding["code"] == "not_captured"
    monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / "second"))
    job = ran(LOOKS_UP.format(decorator="@tracebench.step"), files)
    assert job.assert_exact(1) and not job.holds("bob-82")
    monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / "third"))
    ran(
        LOOKS_UP.format(decorator=""),
        {**files, "tracebench.toml": 'names.config.artifacts = "customers.json"'},
    ).assert_exact(1)


def test_methods_closures_and_registered_rules_replay(ran):
    job = ran(
        """
        import argparse, functools, logging, sqlite3, threading, tracebench
        from sklearn.dummy import DummyRegressor
        import plugins
        from registry import RULES

        def timed(function):
            @functools.wraps(function)
            def inner(*args):
                return function(*args), "timed"
            return inner

        class Service:
            def __init__(self, limit):
                self.limit, self.model = limit, DummyRegressor().fit([[0]], [3])
                self.database, self.lock, self.log = sqlite3.connect(":memory:"), threading.Lock(), logging.getLogger("x")
                self.unused = object()

            @tracebench.decision(subject="who")
            def decide(self, who):
                with self.lock:
                    self.log.info(who)
                    return self.database.execute("select 2").fetchone()[0] + self.model.predict([[0]])[0] > self.limit

        @tracebench.decision
        @timed
        def by_rules(amount):
            return [rule(amount) for rule in RULES]

        @tracebench.decision
        def injected(service):
            return service.model.predict([[0]])[0], {"token": "Paris"}

        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--rate", default=0.25)
            rate, model = parser.parse_args().rate * 3, DummyRegressor().fit([[0]], [4])

            @tracebench.step
            def look(who):
                return parser.prog

            @tracebench.decision
            def priced(who, database, extra=1):
                return look(who), rate * model.predict([[0]])[0] + extra, database.execute("select 1").fetchall()

            priced("ann", sqlite3.connect(":memory:")), injected(Service(1))
            Service(4.5).decide("ann"), Service(5.5).decide("bob"), by_rules(3)

        if __name__ == "__main__":
            main()
        """,
        registry="RULES = []\ndef rule(function):\n    RULES.append(function)\n    return function",
        plugins="from registry import rule\n@rule\ndef large(amount): return amount > 2",
    )
    assert job.answers() == [["main.py", 4, [[1]]], [3, {"token": "Paris"}], True, False, [[True], "timed"]]
    job.assert_exact(5)


def test_what_no_start_up_builds_is_a_named_gap(ran):
    job = ran("""
        import queue, tracebench

        def main():
            waiting = queue.Queue()
            tracebench.decision(lambda: waiting.qsize())()

        main()
    """)
    assert "the Queue in waiting" in str(job.audit()["gaps"]) and shares(job.audit()) == [0] * 3


def test_a_service_that_builds_its_parts_in_a_lifespan_replays(ran, provider):
    job = ran(
        """
        from fastapi.testclient import TestClient
        from service import app

        with TestClient(app) as client:
            for who in ("ann", "bob"):
                print(client.post(f"/ask/{who}", json={"text": "hello"}, headers={"x-tier": "gold"}).json())
        """,
        service="""
        import contextlib, os, re, sqlite3, httpx, tracebench
        from fastapi import BackgroundTasks, Depends, FastAPI, Request
        from fastapi.responses import JSONResponse
        from sklearn.dummy import DummyRegressor

        @contextlib.asynccontextmanager
        async def lifespan(app):
            app.state.model, app.state.pattern = DummyRegressor().fit([[0]], [4]), re.compile("l+")
            async with httpx.AsyncClient(base_url=os.environ["PROVIDER"]) as app.state.client:
                yield

        app = FastAPI(lifespan=lifespan)

        def database():
            yield sqlite3.connect(":memory:", check_same_thread=False)

        @app.post("/ask/{who}")
        @tracebench.decision(subject="who")
        async def ask(who: str, request: Request, later: BackgroundTasks, connection=Depends(database)):
            state, text = request.app.state, (await request.json())["text"]
            later.add_task(print, "sent")
            found = (await state.client.get("/")).json()["number"], connection.execute("select 1").fetchone()
            return JSONResponse([*found, state.pattern.findall(text), state.model.predict([[0]])[0], request.headers["x-tier"]])
        """,
    )
    assert "[2, [1], ['ll'], 4.0, 'gold']" in job.out
    job.assert_exact(2)


def test_no_planted_secret_is_stored_and_the_decision_still_replays(ran, provider):
    planted = {
        "variable": "plain-words-of-a-variable",
        "source": "sk-" + "a1" * 12,
        "named in source": "hunter2-in-source",
        "config": "hunter2-in-config",
        "yaml": "hunter2-in-yaml",
        "dotenv": "hunter2-in-dotenv",
        "file": "hunter2-in-a-file",
        "address": "hunter2-in-address",
        "argument": "hunter2-in-argument",
        "step": "hunter2-in-a-step",
        "column": "hunter2-in-a-column",
    }
    job = ran(
        f"""
        import json, os, sqlite3, dotenv, httpx, yaml, tracebench

        dotenv.load_dotenv()
        PARTNER, DB_PASSWORD = "{planted["source"]}", "{planted["named in source"]}"
        CONFIG, OTHER = json.load(open("config.json")), yaml.safe_load(open("settings.yaml"))
        client = httpx.Client(base_url=os.environ["PROVIDER"], event_hooks={{"request": [lambda _: OTHER["rate"]]}})
        database = sqlite3.connect(":memory:")

        @tracebench.step
        def sign_in(password):
            return {{"access_token": os.environ["GIVEN"]}}

        @tracebench.decision
        def decide(form):
            keys = [os.environ["BUREAU_API_KEY"], PARTNER, CONFIG["api_key"], OTHER["password"], os.environ["DOT_SECRET"]]
            keys += [open("token.txt").read(), sign_in(DB_PASSWORD)["access_token"]]
            keys += database.execute("select 'hunter2-' || 'in-a-column' as api_key").fetchone()
            for key in keys:
                client.post("/", params={{"q": key}}, json={{"note": f"with {{key}}"}}, headers={{"authorization": f"Bearer {{key}}"}})
            return len(keys), os.environ["DATABASE_URL"], form

        decide({{"password": os.environ["TYPED"]}})
        """,
        {
            "config.json": f'{{"api_key": "{planted["config"]}"}}',
            "settings.yaml": f"password: {planted['yaml']}\nrate: 1\n",
            ".env": f"DOT_SECRET={planted['dotenv']}",
            "token.txt": planted["file"],
        },
        {
            "BUREAU_API_KEY": planted["variable"],
            "DATABASE_URL": f"postgresql://me:{planted['address']}@db/loans",
            "TYPED": planted["argument"],
            "GIVEN": planted["step"],
        },
    )
    assert [
        where for where, secret in {**planted, "cookie": "cookie-value-81"}.items() if job.holds(secret)
    ] == []
    assert "written in the application's source" in job.log and "hunter2" not in job.log
    job.assert_exact(1)


def test_a_file_that_is_named_like_config_is_not_sealed_if_it_names_the_subject(ran):
    job = ran(
        LOOKS_UP.format(decorator="").replace("customers.json", "policy.json"),
        {"policy.json": '{"ann-81": 5, "bob-82": 1}'},
    )
    assert shares(job.audit()) == [0] * 3 and not job.holds("bob-82")


def test_models_that_are_loaded_by_the_first_decision_serve_every_one(ran):
    job = ran(
        """
        import joblib, numpy, xgboost
        from sklearn.dummy import DummyRegressor
        joblib.dump(DummyRegressor().fit([[0]], [4]), "first.pkl")
        xgboost.XGBRegressor(n_estimators=2).fit(numpy.eye(2), [0, 1]).save_model("second.ubj")
        from service import decide
        decide("ann"), decide("bob")
        """,
        service="""
        import functools, joblib, tracebench, xgboost

        booster = None

        @functools.cache
        def estimator(name):
            return joblib.load(f"{name}.pkl")

        @tracebench.decision
        def decide(who):
            global booster
            booster = booster or xgboost.Booster(model_file="second.ubj")
            return estimator("first").predict([[0]])[0] + booster.inplace_predict([[0, 1]])[0]
        """,
    )
    assert job.kinds() == [["model", "model"], ["memory", "model", "model"]] and job.assert_exact(2)


def test_torch_models_and_pipelines_run_again_with_their_random_state(ran):
    job = ran("""
        import torch, transformers, tracebench

        class Gate(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def forward(self, rows):
                return self.layer(rows).sigmoid()

        gate, write = Gate().eval(), transformers.pipeline("text-generation", "distilbert/distilgpt2")

        @tracebench.decision
        def decide(question):
            text = write(question, do_sample=True, max_new_tokens=4)[0]["generated_text"]
            return text, gate(torch.tensor([[len(text) / 9]])).item()

        decide("Why"), decide("Why")
    """)
    assert job.kinds() == [["model", "model"]] * 2 and shares(job.audit()) == [100] * 3
    assert job.assert_exact(2)["steps"] == {"rerun": 4, "from_record": 0}


def test_a_service_that_is_an_argument_keeps_its_table_out_and_a_requests_own_object_replays(ran):
    job = ran(
        """
        import dataclasses, os, tracebench

        class Book:
            def __init__(self, people):
                self.rows = {who: {"note": f"{who}-is-ill"} for who in people}

            @tracebench.step
            def note(self, who):
                return self.rows[who]["note"]

        @dataclasses.dataclass
        class Quote:
            who: str

            @tracebench.decision(subject=lambda self: self.who)
            def price(self):
                return len(self.who)

        class Case:
            def __init__(self, who):
                self.who = who

            @tracebench.decision(subject=lambda self: self.who)
            def settle(self):
                return self.who.upper()

        log = open("out.csv", "a")
        book = Book(os.environ["WHO"].split())

        @tracebench.decision(subject="who")
        def decide(who, book):
            print(os.environ.get("WHO"), file=log)
            return book.note(who)

        for who in os.environ["WHO"].split():
            decide(who, book), Quote(who).price(), Case(who).settle()
        """,
        environment={"WHO": "ann-81 bob-82"},
    )
    assert job.shown()[1]["request"]["value"] == {"self": {"who": "ann-81"}} and job.assert_exact(6)
    assert job.cli.json("erase", "--subject", "ann-81")["notes"] == [] and not job.holds("ann-81")
