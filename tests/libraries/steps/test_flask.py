"""A Flask view is a decision, and what it reads from its request and its app is steps."""

from tests.support.cli import shares


def test_a_view_replays_with_its_request_its_session_and_its_config_and_keeps_no_login(ran):
    job = ran(
        """
        import os, sqlite3, tracebench
        from flask import Flask, abort, current_app, g, jsonify, request, session

        app = Flask(__name__)
        app.config.update(SECRET_KEY=os.urandom(8).hex(), BUREAU=os.environ["LOGIN"], LIMIT=5, DEBUG=True)

        @app.before_request
        def sign_in():
            g.branch, session["visits"] = os.urandom(2).hex(), 3

        def database():
            if "db" not in g:
                g.db = sqlite3.connect(":memory:")
            return g.db

        @app.post("/loans/<who>")
        @tracebench.decision(subject="who")
        def decide(who):
            current_app.logger.info("deciding")
            if "Authorization" not in request.headers:
                abort(401)
            amount = request.get_json(force=True)["amount"] * request.args.get("times", 1, int)
            [(fee,)] = database().execute("select 1")
            session["last"] = amount
            answer = jsonify(
                approved=amount + fee < current_app.config["LIMIT"], branch=g.branch, visits=session.get("visits"),
                channel=request.headers.get("x-channel"), absent=getattr(g, "absent", None),
            )
            return answer, 201

        headers = {"Authorization": "Bearer " + os.environ["LOGIN"][::-1], "X-Channel": "web"}
        for given in (headers, {}):
            print(app.test_client().post("/loans/ann?times=2", json={"amount": 1}, headers=given).status_code)
        """,
        environment={"LOGIN": "plain-words-only"},
    )
    [answer, _], refused = job.answers()
    assert job.out.split() == ["201", "401"] and refused["raised"] == "Unauthorized"
    assert [answer["body"][each] for each in ("approved", "visits", "channel")] == [True, 3, "web"]
    steps = {each["name"]: each["output"] for each in job.shown()[0]["steps"]}
    assert (steps["request.get_json"], steps["current_app.config"]["LIMIT"]) == ({"amount": 1}, 5)
    assert job.assert_exact(2) and shares(job.audit()) == [100] * 3
    assert not job.holds("plain-words-only"[::-1])
