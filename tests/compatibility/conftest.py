"""Writable copies of the files that sonofleet 0.1.0 stored. See tests/fixtures/v1/README.md."""

import hashlib
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.models.registry import open_model


@pytest.fixture(scope="session")
def v1_directory():
    return Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture
def v1_store(v1_directory, tmp_path):
    """The model store, with its weights files restored."""
    store_directory = shutil.copytree(v1_directory / "store", tmp_path / "store")
    weights = bytearray(open_model("phantom").weights)
    (store_directory / "models" / "ba0e834379e4391a" / "weights.safetensors").write_bytes(weights)
    weights[-2] ^= 1
    (store_directory / "models" / "79cf0f2769328918" / "weights.safetensors").write_bytes(weights)
    return store_directory


@pytest.fixture
def v1_scans(v1_directory, tmp_path):
    return shutil.copytree(v1_directory / "scans", tmp_path / "scans").resolve()


@pytest.fixture
def v1_results(v1_directory, v1_scans, tmp_path):
    """The results, as 0.1.0 would have written them for the copy at `v1_scans`.

    The input id and the file signatures depend on the path and the inode times, which a checkout does not preserve.
    They are recomputed with the formulas of 0.1.0, deliberately without calling the product.
    """
    results_directory = shutil.copytree(v1_directory / "results", tmp_path / "results")
    input_id = hashlib.sha256(ascii(str(v1_scans)).encode()).hexdigest()[:16]
    (input_record,) = (results_directory / "inputs").iterdir()
    input_record.unlink()
    input_record.with_name(input_id).write_text(str(v1_scans))

    (part_path,) = (results_directory / "images").iterdir()
    table = pq.read_table(part_path)
    rows = table.to_pylist()
    for row in rows:
        file_status = (v1_scans / row["source"]).stat()
        row["input"] = input_id
        row["stamp"] = f"{file_status.st_size}:{file_status.st_mtime_ns}:{file_status.st_ctime_ns}"
    pq.write_table(pa.Table.from_pylist(rows, table.schema), part_path)
    return results_directory
