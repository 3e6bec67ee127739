from typing import Literal

import pytest
from pydantic import Field

from tracebench.errors import Damaged
from tracebench.store import strict_json
from tracebench.store.versions import newest

NOTE = Literal["tracebench/note/v1", "tracebench/note/v2"]


class Note(strict_json.Document):
    format: NOTE = Field(newest(NOTE), alias="schema")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_reader_takes_every_listed_version_and_keeps_its_bytes(version):
    data = b'{"schema":"tracebench/note/%b"}' % version.encode()
    assert strict_json.parse(Note, data, "note").canonical() == data


def test_a_writer_uses_the_newest_and_a_newer_one_is_named():
    assert Note().format == "tracebench/note/v2"
    with pytest.raises(Damaged, match="v3, not .*v1 or .*v2; it needs a newer TraceBench"):
        strict_json.parse(Note, '{"schema": "tracebench/note/v3"}', "note")
