"""A library that a replay cannot answer shows as a gap in the audit, and the advised step closes it."""

import pytest

from tests.support.cli import shares

JOBS = {
    "psycopg2": """
        import psycopg2
        def look():
            with psycopg2.connect(os.environ["DATABASE_URL"]) as connection, connection.cursor() as cursor:
                cursor.execute("select 81")
                return cursor.fetchone()[0]
    """,
    "grpc": """
        import concurrent.futures, grpc
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        handlers = {"look": grpc.unary_unary_rpc_method_handler(lambda *_: b"81")}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bureau", handlers)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        def look():
            return int(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).unary_unary("/Bureau/look")(b""))
    """,
    "Django": """
        from django.conf import settings
        settings.configure(LIMIT=81)
        def look():
            return settings.LIMIT
    """,
    "duckdb": """
        import duckdb
        def look():
            return duckdb.connect().execute("select 81").fetchone()[0]
    """,
    "random bytes": """
        import secrets
        def look():
            return 81 + secrets.randbelow(2) // 2
    """,
    "not one local file": """
        import polars
        open(os.environ["WORLD"] + "/part.csv", "w").write("score\\n81")
        def look():
            return polars.read_csv(os.environ["WORLD"] + "/*.csv")["score"][0]
    """,
    "template": """
        import flask
        (app := flask.Flask(__name__)).app_context().push()
        def look():
            return int(flask.render_template_string("{{ 9 * 9 }}"))
    """,
    "sqlite3": """
        import sqlite3
        def look():
            return sqlite3.connect(":memory:").cursor(sqlite3.Cursor).execute("select 81").fetchone()[0]
    """,
}


@pytest.mark.parametrize("library", JOBS)
def test_it_is_a_gap_unless_it_is_inside_a_step(ran, postgres, library):
    job = ran(
        f"""
        import os, tracebench
        {JOBS[library]}
        @tracebench.step
        def stepped():
            return look()

        @tracebench.decision
        def bare():
            return look()

        @tracebench.decision
        def advised():
            return stepped()

        bare(), advised()
        """,
        environment={"DATABASE_URL": postgres},
    )
    audit = job.audit()
    assert job.answers() == [81, 81] and shares(audit) == [50] * 3
    assert library in str(job.shown()[0]["gaps"]) and "@tracebench.step" in str(audit)
    assert job.replayed("--decision", job.shown()[1]["id"])["verdict"] == "exact"
