"""A model library that TraceBench has never heard of, added from outside the package."""

import sys
from pathlib import Path

import tracebench
from tests.support.cli import shares

LIBRARY = """
class Ruler:
    def __init__(self, limit):
        self.limit = limit

    def judge(self, rows):
        return [sum(row) > self.limit for row in rows]
"""
INSTRUMENTOR = """
from tracebench.adapter.models import ModelInstrumentor
import rulers

class RulerInstrumentor(ModelInstrumentor):
    methods = ("judge",)

    def patch(self):
        self.watch_class(rulers.Ruler)

    def snapshot(self, model, folder):
        (folder / "limit").write_text(str(model.limit))

    def load(self, folder, trust_code):
        return rulers.Ruler(float((folder / "limit").read_text()))
"""


def test_a_new_library_is_captured_audited_and_replayed(lab, cli, monkeypatch, request):
    Path("rulers.py").write_text(LIBRARY)
    Path("ruler_plugin.py").write_text(INSTRUMENTOR)
    (info := Path("ruler_plugin-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: ruler-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tracebench.instrumentors]\nrulers = ruler_plugin:RulerInstrumentor\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("rulers", "ruler_plugin")])

    tracebench.autolog()
    import rulers

    with lab.run() as run:
        model = rulers.Ruler(5)
        model.judge([[1, 2], [3, 4]])
        model.limit = 2
        model.judge([[1, 2]])

    assert [each.output for each in tracebench.read_decisions(run)] == [False, True, True]
    assert shares(cli.audit(run)) == [100] * 3
    assert cli.json("replay", run)["counts"] == {"exact": 3}
