"""The error for a missing or broken optional library."""

import json
import re
import sys
from pathlib import Path

import pytest

from tracebench.errors import BadInput, import_extra


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({"url": "file:///clone", "dir_info": {}}, "pip install '.[s3]'"),
        ({}, "pip install '.[s3]'"),
        ({"url": "file:///t.whl", "archive_info": {}}, "pip install 'tracebench[s3] @ file:///t.whl'"),
        (
            {"url": "https://example.org/t", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "pip install 'tracebench[s3] @ git+https://example.org/t@abc'",
        ),
    ],
)
def test_a_missing_extra_is_installed_from_where_tracebench_came(monkeypatch, origin, command):
    (info := Path("tracebench-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: tracebench\nVersion: 1\n")
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    with pytest.raises(BadInput, match=re.escape(command)):
        import_extra("no_such_library", "s3", "this")


def test_a_broken_library_is_not_only_called_missing(monkeypatch):
    Path("broken_library.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(BadInput, match="undefined symbol"):
        import_extra("broken_library", "s3", "this")
