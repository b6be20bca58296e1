"""Tests that do not need detectron2."""

import os
import pickle
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from pipeline.core.errors import ConfigError
from pipeline.models.detectron2.checkpoint import read_checkpoint, read_config
from tests.support.commands import run_sonofleet


class CreatesDirectoryWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_config_or_checkpoint_is_never_executed(tmp_path):
    canary = tmp_path / "canary"
    checkpoint = {"model": CreatesDirectoryWhenUnpickled(canary)}
    torch.save(checkpoint, tmp_path / "a.pth")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(checkpoint))
    (tmp_path / "a.yaml").write_text(f"MODEL: !!python/object/apply:os.mkdir ['{canary}']")
    (tmp_path / "a.py").write_text(f"import os; os.mkdir('{canary}')")
    readers = {"a.pth": read_checkpoint, "a.pkl": read_checkpoint, "a.yaml": read_config, "a.py": read_config}
    for filename, read_file in readers.items():
        with pytest.raises(ConfigError, match=filename):
            read_file(tmp_path / filename)
    assert not canary.exists()


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_checkpoints_with_numpy_values_are_read(protocol, tmp_path):
    checkpoint = {"model": {"module.weight": np.arange(3.0)}, "best_metric": np.float64(0.5)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(checkpoint, protocol))
    torch.save(checkpoint, tmp_path / "a.pth")
    for filename in ("a.pkl", "a.pth"):
        assert read_checkpoint(tmp_path / filename)["weight"].tolist() == [0, 1, 2]


def test_config_is_merged_over_its_base(tmp_path):
    (tmp_path / "base.yaml").write_text("MODEL: {A: 1, B: 2}")
    (tmp_path / "config.yaml").write_text('_BASE_: base.yaml\nMODEL: {B: "(600,)"}')
    assert read_config(tmp_path / "config.yaml") == {"MODEL.A": 1, "MODEL.B": [600]}


def test_cyclic_base_reference_is_rejected(tmp_path):
    (tmp_path / "config.yaml").write_text("_BASE_: config.yaml")
    with pytest.raises(ConfigError, match="cycle"):
        read_config(tmp_path / "config.yaml")


@pytest.mark.skipif(bool(find_spec("detectron2")), reason="detectron2 is installed")
def test_missing_detectron2_error_has_installation_command(synthetic_dataset, tmp_path):
    result = run_sonofleet("train", synthetic_dataset, "--recipe", "vgg16", "--out", tmp_path, expected_status=1)
    (line,) = result.stderr.splitlines()
    assert "-c conda-forge" in line
