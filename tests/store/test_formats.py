import io
import zlib
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.capsule.format.ledger import Batch, Record, from_line, to_line
from tracebench.capsule.write import journal
from tracebench.errors import Damaged
from tracebench.store import merkle, strict_json
from tracebench.store.blobs import Tree
from tracebench.store.objects import is_safe_key


def rfc_root(leaves):
    if len(leaves) == 1:
        return leaves[0]
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(b"\1" + rfc_root(leaves[:split]) + rfc_root(leaves[split:])).digest()


@given(st.integers(1, 70), st.data())
def test_a_proof_holds_only_for_its_own_leaf(size, data):
    leaves = [merkle.leaf(bytes([number])) for number in range(size)]
    at = data.draw(st.integers(0, size - 1))
    root, path = merkle.root(leaves), merkle.proof(leaves, at)
    assert (
        root == rfc_root(leaves) == merkle.root([merkle.root(leaves[n : n + 8]) for n in range(0, size, 8)])
    )
    assert [n for n in range(size + 1) if merkle.root_from_proof(leaves[at], n, size, path) == root] == [at]
    assert merkle.root_from_proof(leaves[at], at, size, [*path, root]) is None


parts = st.tuples(st.sampled_from(["full", "digest"]), st.integers(0, 99))
records = st.builds(
    Record, st.text(), st.integers(0, 1 << 60), st.text(), st.text(), parts, parts,
    seed=st.none() | st.text(), batch=st.none() | st.builds(Batch, st.text(), st.integers(1, 9)),
)  # fmt: skip


@given(records, st.data())
def test_a_line_comes_back_and_any_flip_is_seen(record, data):
    line = bytearray(to_line(record))
    assert from_line(bytes(line)) == record and line.count(b"\n") == 1
    line[data.draw(st.integers(0, len(line) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(ValueError):
        from_line(bytes(line))


@given(st.lists(st.binary(max_size=30), min_size=1, max_size=5), st.data())
def test_a_journal_loses_only_the_frame_that_is_hurt(entries, data):
    frames = [journal.frame(number, b"line", entry) for number, entry in enumerate(entries)]
    hurt = data.draw(st.integers(0, len(frames) - 1))
    at = sum(map(len, frames[:hurt])) + data.draw(st.integers(0, len(frames[hurt]) - 1))
    whole = bytearray(b"".join(frames))

    cut = journal.JournalReader(io.BytesIO(whole[:at]), 0)
    assert [frame.entry for frame in cut] == entries[:hurt] and not cut.damaged_tail

    whole[at] ^= 1
    flipped = journal.JournalReader(io.BytesIO(whole), 0)
    assert [frame.entry for frame in flipped] == entries[:hurt] + entries[hurt + 1 :]
    assert flipped.damaged_tail == (hurt == len(frames) - 1)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('{"files": {}, "files": {}}', "duplicate key"),
        ('{"files": NaN}', "NaN"),
        ('{"files": 1e999}', "1e999"),
        ("[" * 70 + "]" * 70, "nested past the limit"),
        pytest.param("[" * 100_000, "nested past the limit", id="deep"),
        ('{"schema": "tracebench/tree/v2"}', "tracebench/tree/v2, not tracebench/tree/v1; it needs a newer"),
        ('{"schema": "tracebench/tree/v1", "files": {"../x": {}}}', "not a plain relative path"),
    ],
)
def test_doubtful_json_is_refused_by_name(text, phrase):
    with pytest.raises(Damaged, match=phrase):
        strict_json.parse(Tree, text, "tree")


def test_a_line_that_is_nested_too_deeply_is_refused():
    body = b'{"id":' + b"[" * 5000 + b"]" * 5000 + b',"type":"decision/v1"}'
    for each in (body, b'{"x":' + body + b"}"):
        with pytest.raises(ValueError):
            from_line(b"%08x %b\n" % (zlib.crc32(each), each))


def test_a_key_that_no_file_can_have_is_unsafe():
    assert [is_safe_key(key) for key in ("é", "\udce9", "\ud800")] == [True, True, False]
