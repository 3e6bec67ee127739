"""Whether a missing module is blamed on the capsule or on this machine."""

import pytest

from tracebench.capsule.format.verdicts import Reason
from tracebench.environment.distributions import installed
from tracebench.environment.runtime import PYTHON_NAME
from tracebench.replay.predictions import blocker_from


@pytest.mark.parametrize(
    ("used", "module", "code"),
    [
        ({"py-otp": {"modules": ["otp"]}}, "rules", Reason.UNSEALED_CODE),
        ({}, "rules", Reason.UNSEALED_CODE),
        ({"py-otp": {"modules": ["otp"]}}, "otp.codes", Reason.OTHER_RUNTIME),
        ({"py-otp": {"modules": ["space.otp"]}}, "space", Reason.OTHER_RUNTIME),
        ({"py-otp": {}}, "otp", Reason.OTHER_RUNTIME),
        (None, "otp", Reason.OTHER_RUNTIME),
    ],
)
def test_an_absent_package_is_blamed_only_for_a_module_that_it_can_provide(used, module, code):
    recorded = {"python": PYTHON_NAME, "packages": {"py-otp": "1"}, "used": used}
    assert blocker_from(ModuleNotFoundError(name=module), recorded, set()).code is code


def test_a_package_is_recorded_with_its_modules():
    assert "sklearn" in installed()["scikit-learn"].description["modules"]
