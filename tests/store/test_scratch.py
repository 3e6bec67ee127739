import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.store import scratch


@given(
    st.lists(
        st.tuples(st.booleans(), st.sampled_from(["", "a", "b", "é", "\udc80", "a\0"]), st.integers(1, 9))
    )
)
def test_it_acts_as_a_dict_in_memory_and_on_disk(actions):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "_IN_MEMORY", 2)
        ours, model = scratch.ScratchMap(), {}
        for is_added, key, value in actions:
            if is_added:
                assert ours.add(key, value) == (key not in model)
                model.setdefault(key, value)
            else:
                assert ours.pop(key) == model.pop(key, None)
            assert (len(ours), ours.get(key), list(ours.values())) == (
                len(model),
                model.get(key),
                [*model.values()],
            )
