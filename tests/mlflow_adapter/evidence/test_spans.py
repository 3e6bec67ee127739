import json

from hypothesis import given
from hypothesis import strategies as st

from tracebench.capsule.maintain.spans import trail_of
from tracebench.evidence.findings import Findings
from tracebench_mlflow.backends.interface import Trace
from tracebench_mlflow.evidence import spans
from tracebench_mlflow.evidence.traces import TraceReader

NAMES = st.sampled_from(
    [
        *spans._INPUTS,
        *spans._OUTPUTS,
        *("mlflow.spanType", "gen_ai.request.model", "gen_ai.request.seed", "gen_ai.prompt.0.content"),
        *(
            "invocation_params",
            "llm.invocation_parameters",
            "gen_ai.data_source.id",
            "model",
            "messages",
            "name",
        ),
    ]
)
VALUES = st.recursive(
    st.none()
    | st.integers(-9, 9)
    | st.sampled_from(["LLM", "RETRIEVER", "gpt-4o", "gen_ai.choice", "{", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
SPANS = st.fixed_dictionaries(
    {"attributes": st.dictionaries(NAMES, VALUES | VALUES.map(json.dumps), max_size=5) | VALUES},
    optional=dict.fromkeys(("span_id", "parent_span_id", "name", "events", "status", "start_time"), VALUES),
)


class NoRegistry:
    def resolve(self, *_):
        return None


@given(st.lists(SPANS, min_size=1, max_size=4))
def test_every_span_becomes_one_step_whatever_it_holds(raw):
    decision = TraceReader(Findings(), NoRegistry()).decision(Trace("tr-1", "0", 0, True, {}, {}), raw)
    trail, gap = trail_of(decision)
    assert [step.number for step in trail.steps] == list(range(1, len(raw) + 1)) and not gap
    assert all(step.parent <= len(raw) for step in trail.steps)
