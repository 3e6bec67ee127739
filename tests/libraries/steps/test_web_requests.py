"""Whatever a decision reads from its web request either replays, or is a gap as soon as it is recorded."""

LOGINS = {"TOKEN": "words-of-a-login", "VISIT": "words-of-a-cookie"}


def assert_exact_or_gap(job, kept, gaps):
    """The job's decisions are named by their first argument. Those in `kept` come first."""
    shown = job.shown()
    assert [each["request"]["value"]["what"] for each in shown] == [*kept, *gaps]
    assert [each["output"]["value"] for each in shown if "raised" in str(each["output"]["value"])] == []
    audit = job.audit()
    assert sum(gap["decisions"] for gap in audit["gaps"]) == len(gaps), audit["gaps"]
    assert {gap["file"] for gap in audit["gaps"]} == {"main.py"}
    verdict = job.replayed()
    assert {each["decision"] for each in verdict["findings"]} <= {
        each["id"] for each in shown[len(kept) :]
    }, verdict
    assert verdict["counts"]["exact"] + len(verdict["findings"]) == len(shown)
    assert not any(job.holds(each[::-1]) for each in LOGINS.values())


def test_a_fastapi_request(ran):
    kept = ["address", "headers", "scope", "session", "user", "added", "form", "stream", "file"]
    gaps = ["cookie", "login", "all headers", "raw headers", "whole scope", "route"]
    job = ran(
        f"""
        import os, tracebench
        from fastapi import FastAPI, Request, UploadFile
        from fastapi.testclient import TestClient
        from starlette.authentication import SimpleUser

        app = FastAPI()

        @tracebench.step
        def signed_in(request):
            return len(request.cookies["visit"])

        async def form(request):
            async with request.form() as fields:
                return fields.getlist("tag"), await fields["scan"].read(4), fields["scan"].content_type

        async def stream(request):
            return b"".join([chunk async for chunk in request.stream()]).decode()[-30:]

        READS = {{
            "address": lambda r: [r.client.host, str(r.url), r.base_url.port, r.query_params.getlist("a"), r.method],
            "headers": lambda r: [r.headers["x-" + "tier"], "authorization" in r.headers, "visit" in r.cookies, signed_in(r)],
            "scope": lambda r: [r.scope["scheme"], r.scope.get("absent", 1), r["http_version"], r.get("root_path")],
            "session": lambda r: [r.session["visits"], dict(r.session)],
            "user": lambda r: [r.user.display_name, r.user.is_authenticated, str(r.url_for("read", what="x"))],
            "added": lambda r: [r.branch, getattr(r, "absent", None)],
            "cookie": lambda r: len(r.cookies.get("visit")),
            "login": lambda r: len(r.headers["authorization"]),
            "all headers": lambda r: len(dict(r.headers)),
            "raw headers": lambda r: len(r.scope["headers"]),
            "whole scope": lambda r: len(r.scope),
            "route": lambda r: r.scope["route"].name,
        }}

        @tracebench.decision
        async def decide(what, request):
            if what in ("form", "stream"):
                return await (form if what == "form" else stream)(request)
            return READS[what](request)

        @tracebench.decision
        async def scan(what, scan):
            return scan.filename, scan.size, await scan.read(3), scan.file.read()

        @app.post("/file")
        async def upload(scan_: UploadFile):
            return await scan("file", scan_)

        @app.post("/{{what}}")
        async def read(what: str, request: Request):
            request.scope.update(session={{"visits": 3}}, user=SimpleUser("ann"))
            request.branch = os.urandom(2).hex()
            return await decide(what, request)

        login, visit = os.environ["TOKEN"][::-1], os.environ["VISIT"][::-1]
        client = TestClient(app, headers={{"Authorization": login, "Cookie": "visit=" + visit, "X-Tier": "gold"}})
        for what in {[*kept, *gaps]}:
            files = {{"scan_" if what == "file" else "scan": ("id.txt", b"passport")}}
            client.post(f"/{{what}}?a=1&a=2", data={{"tag": ["x", "y"]}}, files=files).raise_for_status()
        """,
        environment=LOGINS,
    )
    assert_exact_or_gap(job, kept, gaps)


def test_a_flask_request(ran):
    kept = ["address", "headers", "environ", "form", "proxied"]
    gaps = ["cookie", "login", "all headers", "whole environ", "own class", "stream"]
    job = ran(
        f"""
        import io, os, tracebench
        from flask import Flask, request, session

        app = Flask(__name__)

        READS = {{
            "address": lambda: [request.remote_addr, request.url, request.access_route[0], request.user_agent.string],
            "headers": lambda: [request.headers["x-".upper() + "tier"], sorted(request.headers.keys()), len(session)],
            "environ": lambda: [request.environ["SERVER_PORT"], request.cookies.get("absent"), "visit" in request.cookies],
            "form": lambda: [request.form.getlist("tag"), request.files["scan"].read().decode(), request.files["scan"].filename],
            "cookie": lambda: len(request.cookies["visit"]),
            "login": lambda: len(request.environ["HTTP_AUTHORIZATION"]),
            "all headers": lambda: len(dict(request.headers)),
            "whole environ": lambda: len(request.environ),
            "own class": lambda: request.cache_control.max_age,
            "stream": lambda: len(request.stream.read()),
            "proxied": lambda: request._get_current_object().path,
        }}

        @app.post("/<what>")
        @tracebench.decision
        def decide(what):
            return [READS[what]()]

        (client := app.test_client()).set_cookie("visit", os.environ["VISIT"][::-1])
        for what in {[*kept, *gaps]}:
            data = {{"tag": ["x", "y"], "scan": (io.BytesIO(b"passport"), "id.txt")}}
            headers = {{"Authorization": os.environ["TOKEN"][::-1], "X-Tier": "gold"}}
            assert client.post("/" + what, data=data, headers=headers).status_code == 200
        """,
        environment=LOGINS,
    )
    assert_exact_or_gap(job, kept, gaps)
