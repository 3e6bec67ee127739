from hypothesis import given
from hypothesis import strategies as st

from tracebench.discovery.timeline import DecisionTime, Timeline, in_force
from tracebench.evidence.record import Component, Evidence, Logged, State

times = st.integers(0, 30)


@given(st.lists(times, min_size=2, unique=True).map(sorted), st.integers(0, 3), st.lists(times))
def test_a_decision_gets_the_version_in_force_or_none(logged, lag, decisions):
    """The tracker dates each version up to `lag` after it was logged."""
    last = None
    for time in logged:
        replaced = last and (lambda before=last: [before])
        last = Evidence(State.PRESERVED, str(time), logged=Logged(time, time + lag, replaced))
    needs = {Component.INDEX: (last,)}
    timeline = Timeline(needs)
    for time in decisions:
        assert timeline.at(time) == in_force(needs, DecisionTime(time, time))
        [part] = timeline.at(time)[Component.INDEX]
        true = max((each for each in logged if each < time), default=None)
        assert (
            part.source == str(true) if true is not None and time > true + lag else part.state is State.LOST
        )
