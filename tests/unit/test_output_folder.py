"""Whose an output folder is, when two jobs name it."""

import pytest

from support.evidence import Story
from support.jobs import script_spec
from tuneguard.api.base import BadInput
from tuneguard.api.output import OutputFolder


def two_jobs(**spec):
    old, new = Story(**spec).job, Story(**spec).job
    new.metadata.uid = "new"
    return old, new


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_a_deleted_job_that_still_runs_cannot_commit_into_its_successors_folder(tmp_path):
    folder, (old, new) = OutputFolder(tmp_path), two_jobs()
    folder.claim(old)
    write(folder.log(1, 0))
    folder.claim(new)
    assert (folder.belongs_to(old), folder.belongs_to(new)) == (False, True)
    write(folder.checkpoints / "attempt-1/checkpoint-1/manifest.json")
    with pytest.raises(BadInput, match="of another job"):
        folder.claim(old)
    folder.claim(new)


def test_any_file_that_a_script_has_written_is_its_result(tmp_path):
    folder, (old, new) = OutputFolder(tmp_path), two_jobs(**script_spec(training=None))
    write(tmp_path / "put-there-beforehand.txt")
    folder.claim(old)
    folder.claim(old)
    assert not folder.is_open_to(new)
    (tmp_path / "put-there-beforehand.txt").unlink()
    write(folder.log(1, 0))
    assert folder.is_open_to(new)
