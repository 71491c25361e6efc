"""`qsample sdk` never writes over what is the user's."""

import pytest
from click.testing import CliRunner

from qsample import QsampleError
from qsample.cli import main
from qsample.sdk.writing import write_project


@pytest.mark.parametrize(("language", "file"), [("c", "include/qsample.h"), ("js", "package.json")])
def test_the_command_writes_a_project(tmp_path, language, file):
    result = CliRunner().invoke(main, ["sdk", language, "-o", str(tmp_path / "new" / "folder")])
    assert result.exit_code == 0 and (tmp_path / "new" / "folder" / file).is_file()


def test_writing_again_replaces_its_own_files_and_keeps_the_rest(tmp_path):
    write_project(tmp_path, {"same": b"1", "src/changed": b"1", "gone": b"1"})
    (tmp_path / "mine").write_bytes(b"mine")
    before = (tmp_path / "same").stat().st_ino
    write_project(tmp_path, {"same": b"1", "src/changed": b"2", "new": b"2"})
    found = {path.name: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    assert found == {"same": b"1", "changed": b"2", "new": b"2", "mine": b"mine"}
    assert (tmp_path / "same").stat().st_ino == before


@pytest.mark.parametrize("name", ["kept", "gone", "new"])
def test_a_file_that_the_user_changed_or_added_stops_it_before_it_writes(tmp_path, name):
    write_project(tmp_path, {"first": b"1", "kept": b"1", "gone": b"1"})
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(QsampleError, match=f"{name} in .* would lose it"):
        write_project(tmp_path, {"first": b"2", "kept": b"2", "new": b"2"})
    assert ((tmp_path / "first").read_bytes(), (tmp_path / name).read_bytes()) == (b"1", b"mine")


def test_somebody_elses_folder_and_a_file_are_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(QsampleError, match="holds something else"):
        write_project(tmp_path, {"first": b"1"})
    with pytest.raises(QsampleError, match="cannot write"):
        write_project(tmp_path / "notes", {"first": b"1"})
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
