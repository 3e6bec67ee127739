"""Answers and requests that hold the paths of the machine that made them."""


def test_own_paths_replay_exactly_and_a_librarys_frames_are_a_gap(ran):
    job = ran(
        """
        import json, os, pathlib, traceback, tracebench

        @tracebench.step
        def report(text):
            return len(text)

        @tracebench.decision
        def decide(kind, text=""):
            if kind == "paths":
                return report(__file__), {os.getcwd(): pathlib.Path(__file__)}, __file__.encode(), text
            try:
                json.loads("{") if "library" in kind else 1 / 0
            except Exception:
                trace = traceback.format_exc()
                return report(trace) if "sent" in kind else json.dumps({"trace": trace})

        decide("own"), decide("own, sent"), decide("paths", decide("library")), decide("library, sent")
        """
    )
    assert [len(each["gaps"]) for each in job.shown()] == [0, 0, 1, 0, 1]
    assert "traceback" in job.audit()["gaps"][0]["what"]
    assert job.replayed()["counts"] == {"exact": 3, "not_replayable": 2}
