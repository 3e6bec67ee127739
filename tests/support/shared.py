import pytest

from tests.support.cli import ROOT

PUBLISHED = ROOT.parent / "shared/reference/published"
needs_shared = pytest.mark.skipif(not PUBLISHED.exists(), reason="the reference data in ../shared is absent")
