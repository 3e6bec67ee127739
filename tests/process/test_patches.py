"""When an action that waits for a module runs."""

import sys

import pytest
import wrapt

from tracebench.process.patches import Patches


@pytest.fixture
def patches(tmp_path, monkeypatch):
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/__init__.py").write_text("from outer import inner\nIS_WHOLE = True")
    (tmp_path / "outer/inner.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if "tracebench" not in repr(each)])
    yield (patches := Patches())
    patches.undo()
    del sys.modules["outer"], sys.modules["outer.inner"]


def test_a_package_that_is_asked_for_in_mid_import_is_patched_before_its_import_returns(patches):
    seen = []
    patches.when_imported(
        "outer.inner", lambda _: patches.when_imported("outer", lambda outer: seen.append(outer.IS_WHOLE))
    )
    __import__("outer")
    assert seen == [True]


def test_an_import_hook_that_came_before_ours_still_runs(patches):
    seen = []
    wrapt.register_post_import_hook(lambda _: seen.append("theirs"), "outer")
    sys.meta_path.insert(0, wrapt.importer.ImportHookFinder())
    patches.when_imported("outer", lambda _: seen.append("ours"))
    __import__("outer")
    assert sorted(seen) == ["ours", "theirs"]
