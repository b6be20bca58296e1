"""Input files with canary strings in their pixels, names, tags and corrupt content, and a search for those strings."""

import re
from pathlib import Path

import numpy as np
import pyarrow.parquet
import yaml

from pipeline.data.synthetic.datasets import generate_sample
from tests.support import scans
from tests.support.results import read_rows

CANARY_PATTERN = re.compile(rb"marked(north|south)")
# A UID holds only digits, so it cannot match `CANARY_PATTERN`.
STUDY_UID_ROOTS = {"north": "2.25.7310731073107310", "south": "2.25.8420842084208420"}
# The address range and resident size of each private, writable, anonymous mapping in /proc/PID/smaps.
HEAP_MAPPING_PATTERN = re.compile(r"(?m)^(\w+)-(\w+) rw-p \S+ 00:00 .*\n(?:.*\n)*?Rss: +(\d+)")
IMAGES_PER_STUDY = 2


def make_canary(site, location):
    return f"MARKED{site.upper()}{location}"


def make_canary_files(site, image_count, scanner_name="hazy"):
    """Return `image_count` valid DICOM files and three corrupt files, as contents by relative path."""
    name = make_canary(site, "NAME")
    pixel_canary = np.frombuffer(make_canary(site, "PIXELS").encode() * 8, np.uint8)
    content_canary = make_canary(site, "CONTENT").encode()
    tags = {
        "StationName": make_canary(site, "TAG"),
        "PatientName": make_canary(site, "PATIENT"),
        "AccessionNumber": make_canary(site, "ACC"),
        "OperatorsName": make_canary(site, "OPERATOR"),
        "StudyDescription": make_canary(site, "STUDY"),
    }
    files = {}
    for index in range(image_count):
        image, _ = generate_sample(scanner_name, len(site), index)
        image[0, : len(pixel_canary)] = pixel_canary
        study_uid = f"{STUDY_UID_ROOTS[site]}.{index // IMAGES_PER_STUDY}"
        files[f"{name}/{index}.dcm"] = scans.encode_dicom(image[None], StudyInstanceUID=study_uid, **tags)
    valid_dicom = files[f"{name}/0.dcm"]
    photometric = b"MONOCHROME2 "
    return files | {
        f"{name}-truncated.dcm": valid_dicom[:2000],
        f"{name}-text.png": content_canary,
        # pydicom quotes an invalid photometric interpretation in its error.
        f"{name}-invalid.dcm": valid_dicom.replace(photometric, content_canary[: len(photometric)]),
    }


def write_canary_files(directory, site, image_count):
    for relative_path, content in make_canary_files(site, image_count).items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def make_canary_exam_protocol(site):
    """Return an exam protocol whose one exam type is a canary. No canary file shows a cervix, so none is complete."""
    exam_type = {"required_planes": ["four-chamber", "cervix"], "keywords": [make_canary(site, "STUDY")]}
    protocol = {"planes": {"four-chamber": "phantom"}, "exam_types": {make_canary(site, "TYPE").lower(): exam_type}}
    return yaml.safe_dump(protocol).encode()


def assert_exam_canaries_are_stored(output_directory, site):
    """The positive control of a routed site: the values that must not leave it are in its own results."""
    exams = pyarrow.parquet.read_table(output_directory / "exams").to_pylist()
    for column, location in {"accession": "ACC", "operator": "OPERATOR", "exam_type": "TYPE"}.items():
        assert {exam[column].upper() for exam in exams} == {make_canary(site, location)}
    assert all(exam["study"].startswith(STUDY_UID_ROOTS[site]) for exam in exams)
    descriptions = [dict(row["descriptions"]) for row in read_rows(output_directory, "images") if row["status"] == "ok"]
    assert {description["StudyDescription"] for description in descriptions} == {make_canary(site, "STUDY")}


def find_canaries(contents):
    """Return the sites whose canaries occur, in any case, in strs or bytes. The S3 secret is a canary of south."""
    sites = set()
    for content in contents:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        sites.update(site.decode() for site in CANARY_PATTERN.findall(data.lower()))
        sites.update(site for site, uid_root in STUDY_UID_ROOTS.items() if uid_root.encode() in data)
    return sites


def read_files_under(directory):
    """Yield the path and the content of every file. Parquet files are decompressed."""
    for path in directory.rglob("*"):
        if not path.is_file():
            continue
        yield str(path)
        if path.suffix == ".parquet":
            yield str(pyarrow.parquet.read_table(path).to_pylist())
        else:
            yield path.read_bytes()


def read_process_memory(pid):
    """Yield the resident heap mappings of a process that the test started."""
    mappings = HEAP_MAPPING_PATTERN.findall(Path(f"/proc/{pid}/smaps").read_text())
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for start_hex, end_hex, resident_kib in mappings:
            if int(resident_kib):
                start = int(start_hex, 16)
                memory.seek(start)
                yield memory.read(int(end_hex, 16) - start)


def install_leak():
    """A Ray worker setup hook that injects a bug: the reader actor raises an exception that names its file."""
    from actors.screening.reader import ReaderActor  # Imports Ray, which the test process must not do this early.

    def raise_file_name(self, file):
        raise RuntimeError(file.name)

    ReaderActor.open_file = raise_file_name
