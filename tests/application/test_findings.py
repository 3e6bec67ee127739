"""A replay's finding names the first thing that went wrong."""


def test_an_error_is_blamed_and_not_the_step_that_it_kept_from_running(ran):
    job = ran("""
        import os, tracebench

        @tracebench.step
        def look(asked=None):
            return 1

        @tracebench.decision
        def decide(where, process):
            is_replay = process != os.getpid()
            if where == "in a step":
                look(is_replay)
            elif where == "after its steps":
                look()
            if is_replay:
                where.absent
            return where == "after its steps" or look()

        @tracebench.step
        def alert():
            pass

        @tracebench.decision
        def guarded(process):
            try:
                return decide("before a step", process)
            except AttributeError:
                alert()

        guarded(os.getpid())
        for where in ("before a step", "after its steps", "in a step"):
            decide(where, os.getpid())
    """)
    verdict = job.replayed()
    *raised, differs = verdict["findings"]
    assert [(each["reason"], each["step"]) for each in raised] == [
        ("the code raised AttributeError", None)
    ] * 3
    assert all("'absent'" in each["detail"] and each["detail"].endswith("main.py:16") for each in raised)
    assert differs["step"]["number"] == 1 and "cache" not in str(verdict["notes"])
