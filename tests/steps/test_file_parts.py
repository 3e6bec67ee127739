"""Of a large file, only the parts that a decision reads are stored."""

import io
import mmap
import random
import weakref
from pathlib import Path

import pytest

from tracebench.capsule.format import steps
from tracebench.capture.job import JobCapture
from tracebench.steps.context import TapePosition, at_position
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.tape import UnrecordedStep

LINES = b"".join(b"%06d caf\xc3\xa9\r\n" % number for number in range(20_000))


@pytest.fixture(autouse=True)
def watched(isolated):
    Path("rates.dat").write_bytes(LINES)
    JobCapture.current().steps.install_all()


def recorded(decide):
    with at_position(TapePosition(tape := RecordingTape())):
        answer = decide()
    trail = tape.close()
    assert not tape.gaps
    return answer, trail


def replayed(decide, trail):
    """Replay with the file gone."""
    Path("rates.dat").rename("away")
    try:
        with at_position(TapePosition(ReplayingTape(trail, lambda *_: False))):
            return decide()
    finally:
        Path("away").rename("rates.dat")


def read_at(offset, size, mode="rb"):
    with open("rates.dat", mode) as file:
        file.seek(offset)
        return file.read(size)


@pytest.mark.parametrize("seed", range(40))
def test_any_seeks_and_reads_are_unchanged_and_replay(seed):
    def decide():
        draw = random.Random(seed)
        mode, buffering = draw.choice([("r", -1), ("rb", -1), ("rb", 0), ("rb", 100)])
        with open("rates.dat", mode, buffering) as file:
            seen = [type(file), file.name]
            for _ in range(4):
                file.seek(14 * draw.choice([0, draw.randrange(20_000), 19_999, 30_000]))
                ways = [file.readline, lambda: file.read(draw.randrange(9000)), lambda: next(file, None)]
                seen += [draw.choice([*ways, file.read] if seed < 8 else ways)() for _ in range(2)]
            return seen

    plain = decide()
    answer, trail = recorded(decide)
    assert answer == plain == replayed(decide, trail)


def test_a_small_read_of_a_file_over_the_limit_is_stored_in_little_space():
    with open("rates.dat", "ab") as file:
        file.truncate(4 * steps.STEP_LIMIT)
    answer, trail = recorded(lambda: read_at(140_000, 100))
    assert len(steps.encode(trail)) < 3 * io.DEFAULT_BUFFER_SIZE
    assert replayed(lambda: read_at(140_000, 100), trail) == answer == LINES[140_000:140_100]
    for other_read in (lambda: read_at(0, 100), lambda: read_at(140_000, -1)):
        with pytest.raises(UnrecordedStep):
            replayed(other_read, trail)


def test_a_file_that_is_read_through_its_descriptor_is_stored_whole():
    def decide():
        with open("rates.dat", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return mapped[-14:]

    answer, trail = recorded(decide)
    assert replayed(decide, trail) == answer == LINES[-14:]


@pytest.mark.parametrize("filler", [b"-", b"\0"])
def test_a_secret_is_masked_even_if_its_name_was_not_read_and_later_offsets_hold(filler):
    Path("rates.dat").write_bytes(filler * 65_526 + b"\npassword=hunter2-hunter2\nrate=7\n" + LINES)

    def decide():
        with open("rates.dat", "rb") as file:
            file.seek(65_536)
            file.read(3)
            file.seek(65_552)
            return file.readline()

    answer, trail = recorded(decide)
    assert replayed(decide, trail) == answer == b"rate=7\n" and b"hunter2" not in steps.encode(trail)


def test_a_file_that_is_dropped_is_closed_at_once():
    with pytest.warns(ResourceWarning):
        reference, _ = recorded(lambda: weakref.ref(open("rates.dat", "rb", 0)))  # noqa: SIM115
    assert reference() is None
