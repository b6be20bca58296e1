import pytest

from pipeline.core.errors import ConfigError, DataError, ErrorCode
from pipeline.storage.local import compute_fingerprint
from pipeline.training.checkpoint_directory import (
    CheckpointDirectory,
    InitialState,
    compute_task_fingerprint,
    open_checkpoint_root,
)
from pipeline.training.progress import ProgressReader, serialize_history


@pytest.mark.parametrize("image_indices", [None, (0, 2, 5)])
def test_initial_state_round_trips(image_indices, phantom, tmp_path):
    directory = tmp_path / "initial"
    assert not InitialState.is_saved(directory)
    InitialState(phantom, image_indices).save(directory)
    assert InitialState.is_saved(directory)
    assert InitialState.from_directory(directory) == InitialState(phantom, image_indices)


def test_error_round_trips_with_undecodable_file_name(tmp_path):
    directory = CheckpointDirectory(tmp_path)
    assert directory.read_error() is None
    original = DataError("caf\udce9.json: 1 error", public_message="1 error", details=["caf\udce9.png: missing"])
    directory.save_error(original)
    restored = directory.read_error()
    assert str(restored) == str(original)
    assert restored.public_message == "1 error"
    assert restored.code == ErrorCode.INVALID_DATA


def test_fingerprint_differs_from_unversioned_checkpoint_format():
    settings = ("model", "config")
    assert compute_task_fingerprint(settings, []) != compute_fingerprint(settings, [])


def test_checkpoint_root_is_locked(tmp_path):
    with open_checkpoint_root(tmp_path) as root:
        with pytest.raises(ConfigError, match="another run"), open_checkpoint_root(tmp_path):
            pass
        assert root.is_dir()
    assert not root.exists()


@pytest.mark.parametrize("is_resumable", [False, True])
def test_interrupted_run_keeps_checkpoint_root_only_if_resumable(is_resumable, phantom, tmp_path):
    def run_until_interrupted():
        with open_checkpoint_root(tmp_path / "model") as root:
            if is_resumable:
                InitialState(phantom).save(CheckpointDirectory(root / "fingerprint").initial_state_directory)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_until_interrupted()
    assert (tmp_path / "model").exists() == is_resumable


def test_progress_reader_waits_for_complete_lines(tmp_path):
    path = tmp_path / "progress.jsonl"
    content = serialize_history([{"step": 1, "box": 0.1234567}, {"step": 2, "box": 0.5}])
    reader = ProgressReader(path)
    path.write_bytes(content[:-4])
    assert reader.read_new_steps() == [{"step": 1, "box": 0.12346}]
    path.write_bytes(content)
    assert reader.read_new_steps() == [{"step": 2, "box": 0.5}]
    assert reader.read_new_steps() == []
