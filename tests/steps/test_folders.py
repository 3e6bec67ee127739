"""Folder listings and questions about paths are steps."""

import os

import pytest

from tracebench.capture.job import JobCapture
from tracebench.steps.context import TapePosition, at_position
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.tape import UnrecordedStep


def test_every_way_to_list_a_folder_replays_without_the_folder(ran):
    job = ran(
        """
        import glob, os, pathlib, shutil, tracebench
        from os import scandir

        def entries(folder):
            with scandir(folder) as listing:
                return [
                    (each.name, each.path, each.is_dir(), each.is_file(), each.is_file(follow_symlinks=False),
                     each.is_symlink(), each.inode(), each.stat(follow_symlinks=False).st_mtime_ns, repr(each),
                     isinstance(each, os.DirEntry), each.is_file() and (each.stat().st_size, open(each).read()))
                    for each in listing
                ]

        def missing():
            try:
                os.scandir("absent")
            except FileNotFoundError as error:
                return str(error)

        WAYS = {
            "scandir": entries,
            "absolute": lambda folder: entries(os.environ["WORLD"]),
            "first": lambda folder: next(os.scandir(path=os.fsencode(folder))).path,
            "here": lambda folder: [os.listdir(), [each.path for each in os.scandir()]],
            "walk": lambda folder: list(os.walk(folder)),
            "glob": lambda folder: [glob.glob(f"{folder}/**/*.txt", recursive=True), glob.glob(f"{folder}/a.txt")],
            "pathlib": lambda folder: [list(pathlib.Path(folder).iterdir()), list(pathlib.Path(folder).rglob("*.txt"))],
            "links": lambda folder: [os.readlink(f"{folder}/link"), os.path.lexists(f"{folder}/broken")],
            "access": lambda folder: [os.access(f"{folder}/a.txt", mode) for mode in (os.R_OK, os.X_OK)],
            "newest": lambda folder: [os.path.getmtime(each) for each in glob.glob(f"{folder}/*.onnx")],
            "space": lambda folder: shutil.disk_usage(folder).free,
            "missing": lambda folder: missing(),
        }

        @tracebench.decision
        def decide(way, folder):
            return WAYS[way](folder)

        if __name__ == "__main__":
            os.symlink("a.txt", "in/link"), os.symlink("gone", "in/broken"), os.symlink("deep", "in/door")
            pathlib.Path(os.environ["WORLD"], "note").write_text("seen")
            for way in WAYS:
                decide(way, "in")
        """,
        {"in/a.txt": "first", "in/deep/b.txt": "second", "in/v1.onnx": ""},
    )
    assert sorted(job.answers()[5][0]) == ["in/a.txt", "in/deep/b.txt", "in/door/b.txt"]
    os.remove("note")
    assert job.assert_exact(12) and not job.audit()["gaps"]


def test_a_listing_is_lazy_and_a_replay_stops_where_it_stopped(tmp_path):
    for name in "abc":
        (tmp_path / "work" / name).touch()
    JobCapture.current().steps.install_all()
    with at_position(TapePosition(recording := RecordingTape())), os.scandir() as listing:
        first = next(listing)
    assert type(first) is os.DirEntry and list(listing) == []
    with at_position(TapePosition(replaying := ReplayingTape(recording.close(), lambda *_: False))):
        listing = os.scandir()
        assert next(listing).name == first.name
        with pytest.raises(UnrecordedStep):
            next(listing)
    assert "list past entry 1" in replaying.close()["difference"]["texts"][1]


def test_the_search_for_the_temporary_folder_is_no_step(ran):
    job = ran("""
        import tempfile, tracebench

        @tracebench.decision
        def decide():
            tempfile.tempdir = None  # As it is until a process first uses `tempfile`.
            tempfile.TemporaryFile().close()

        decide()
    """)
    assert job.kinds() == [[]] and job.audit()["gaps"] == [] and job.assert_exact(1)
