"""A table that pandas, pyarrow or polars reads from C is seen like any other file."""

from pathlib import Path

from tests.support.cli import shares


def test_a_table_that_a_decision_reads_is_a_step_and_one_that_start_up_reads_is_a_gap(ran):
    job = ran("""
        import os, pandas, polars, pyarrow.csv, tracebench

        WORLD = os.environ["WORLD"]
        polars.DataFrame({"income": [81]}).write_parquet(WORLD + "/people.parquet")
        polars.DataFrame({"income": [81]}).write_csv(WORLD + "/people.csv")
        people = polars.read_csv(WORLD + "/people.csv")

        @tracebench.decision
        def reading():
            return [
                int(pandas.read_parquet(WORLD + "/people.parquet").income[0]),
                polars.scan_parquet(source=WORLD + "/people.parquet").collect()["income"][0],
                pyarrow.csv.read_csv(WORLD + "/people.csv")["income"][0].as_py(),
            ]

        @tracebench.decision
        def remembering():
            return people["income"][0]

        reading(), remembering()
    """)
    for table in Path().glob("people.*"):
        table.unlink()
    assert (
        job.answers() == [[81] * 3, 81]
        and [each["request"] for each in job.shown()[0]["steps"]].count("read") == 3
    )
    verdict = job.replayed()
    assert verdict["counts"] == {"exact": 1, "not_replayable": 1} and shares(job.audit()) == [50] * 3
    assert "the data file people.csv" in verdict["findings"][0]["reason"]
