import tracebench
from tracebench.capsule.write.recorder import open_writer
from tracebench.process.session import SESSION


def test_stopping_the_session_seals_open_recorders_and_late_decisions(cli):
    with tracebench.record(raise_errors=True) as closed:
        closed.decision(0, 0)
    closed.decision(1, 1)
    left_open = tracebench.record(raise_errors=True)
    left_open.decision(2, 2)
    SESSION.stop()
    assert open_writer() is None
    for rec, requests in ((closed, [0, 1]), (left_open, [2])):
        assert sorted(each.request for each in tracebench.read_decisions(rec.capsule)) == requests
        assert cli.json("verify", rec.capsule)["complete"]
