"""Top-level values that a script sets for each person are in that person's entry, and nowhere else."""

from tracebench.capsule.format.state import decode_values

FORMS = {"FORMS": "ann-81,pregnant,scan-due bob-82,well,no-remarks"}


def _only_in_entries(job, text):
    return {each.name for each in job.holds(text)} == {"payloads.bin"}


def _shared_names(job):
    """Return the names of the values in the shared files. The decision's own function has an empty one."""
    states = (each.read_bytes() for each in job.holds("<entry>") if each.name != "payloads.bin")
    return {name for data in states if data[:1] == b"t" for _, name in decode_values(data)}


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


def test_a_command_line_and_a_value_that_a_handler_sets_are_in_no_shared_file(ran):
    job = ran(
        """
        import argparse, os, sys, tracebench

        sys.argv += ["--remark", os.environ["FORMS"].split()[0].split(",")[2]]
        parser = argparse.ArgumentParser()
        parser.add_argument("--remark", default="none")
        options, is_urgent = parser.parse_args(), False

        @tracebench.decision
        def decide():
            return options.remark, is_urgent

        def handle():
            global is_urgent
            is_urgent = True
            decide()

        handle()
        """,
        environment=FORMS,
    )
    assert job.assert_exact(1) and _only_in_entries(job, "scan-due") and _shared_names(job) == {""}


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
    assert _only_in_entries(job, "SCAN-DUE") and _shared_names(job) == {""}
