"""Single definitions are copied out of the user's source, as it was imported and without its secrets."""

import pkgutil
from pathlib import Path

from tracebench.source.excerpt import SourceExcerpt
from tracebench.source.loaded_files import LoadedFiles

SOURCE = """
import math
SCALE = 2
def double(x):
    return SCALE * math.floor(x)
class Rule:
    password = "hunter2"
    def apply(self, x):
        return double(x)
UNRELATED = "training"
"""


def test_a_class_is_stored_as_imported_with_only_its_needs_and_no_secret(checkout):
    module = checkout(rules=SOURCE)
    LoadedFiles.current().note_import(module.__file__)
    Path(module.__file__).write_text(SOURCE.replace("double(x)", "double(x, y)"))
    excerpt = SourceExcerpt(lambda value: value)
    name, files = excerpt.add(module.Rule), excerpt.files()
    assert excerpt.is_masked and b"hunter2" not in files["source.py"]
    assert b"training" not in b"".join(files.values())
    rule = SourceExcerpt.load(files.get, pkgutil.resolve_name, lambda value: value)(name)
    assert rule().apply(3.5) == 6
