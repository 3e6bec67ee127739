"""Top-level values that a script sets for each person are in that person's entry, and nowhere else."""

FORMS = {"FORMS": "ann-81,pregnant,scan-due bob-82,well,no-remarks"}


def _only_in_entries(job, text):
    return {each.name for each in job.holds(text)} == {"payloads.bin"}


def test_the_variables_of_a_batch_loop_are_each_decisions_own(ran):
    job = ran(
        """
        import os, numpy, tracebench

        @tracebench.decision(subject="who")
        def needs_review(who):
            return health.startswith("preg"), details, lengths.sum()

        for form in os.environ["FORMS"].split():
            name, health, remark = form.split(",")
            details, lengths = {name: [remark]}, numpy.array([len(remark)])
            needs_review(name)
        """,
        environment=FORMS,
    )
    assert job.assert_exact(2) and _only_in_entries(job, "pregnant") and _only_in_entries(job, "scan-due")
    job.cli.json("erase", "--subject", "ann-81")
    assert not job.holds("scan-due") and job.replayed()["counts"] == {"exact": 1}


def test_the_widgets_of_a_script_that_is_run_for_each_visitor_never_fall_back_on_their_defaults(ran):
    job = ran(
        """
        import builtins, os, runpy
        for form in os.environ["FORMS"].split():
            builtins.typed = dict(zip(("Name", "Health", "Remark"), form.split(",")))
            builtins.input = builtins.typed.get
            runpy.run_path(os.path.abspath("page.py"), run_name="__main__")
        """,
        environment=FORMS,
        widgets="import builtins\ndef field(label, default): return getattr(builtins, 'typed', {}).get(label, default)",
        page="""
        import tracebench, widgets

        name = widgets.field("Name", "")
        health = widgets.field("Health", "pregnant")
        remarks = [input("Remark")]
        loud = [each.upper() for each in remarks]

        @tracebench.decision(subject="who")
        def needs_review(who):
            return health == "pregnant", len(loud[0])

        needs_review(name)
        """,
    )
    assert job.answers() == [[True, 8], [False, 10]] and job.assert_exact(2)
    assert _only_in_entries(job, "SCAN-DUE")
    assert [
        each
        for each in job.holds("pregnant")
        if b"health" in each.read_bytes() and b'"value"' in each.read_bytes() and each.name != "payloads.bin"
    ] == []
