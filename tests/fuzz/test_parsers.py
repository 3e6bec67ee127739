import pytest

from tests.fuzz.parsers import TARGETS, fuzz


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutated_sample_is_parsed_or_refused_within_the_caps(name):
    endings = fuzz(name, 100)
    assert set(endings) <= {"parsed", "refused"} and sum(endings.values()) == 100
