import datetime

import numpy as np
import pytest
from pydicom import Dataset

from pipeline.data.decoders.dispatch import open_decoder
from tests.support import scans

FRAMES = np.zeros((1, 48, 64), np.uint8)
FUTURE_DATE = datetime.date.today() + datetime.timedelta(400)


@pytest.fixture
def read_metadata(tmp_path):
    def read_tags_and_regions(**tags):
        (tmp_path / "scan").write_bytes(scans.encode_dicom(FRAMES, **tags))
        with open_decoder(tmp_path / "scan") as decoder:
            return decoder.tags, decoder.regions

    return read_tags_and_regions


@pytest.mark.parametrize(
    "malformed_tags",
    [
        {"RegionSpatialFormat": None},
        {"RegionLocationMinX0": None},
        {"RegionLocationMinX0": [1, 2]},
        {"RegionLocationMaxX1": 2**32 - 1},
        {"RegionLocationMinY0": 100, "RegionLocationMaxY1": 90},
        dict.fromkeys(["RegionDataType", "RegionLocationMaxY1"], "deleted"),
    ],
)
def test_malformed_region_does_not_drop_others(malformed_tags, read_metadata):
    malformed_region = scans.build_region(32, 0, 64, 48)
    for keyword, value in malformed_tags.items():
        if value == "deleted":
            del malformed_region[keyword]
        else:
            setattr(malformed_region, keyword, value)
    _, regions = read_metadata(SequenceOfUltrasoundRegions=[malformed_region, scans.build_region(0, 0, 32, 48)])
    assert [(region.window_xyxy, region.spacing_xy_mm) for region in regions] == [((0, 0, 32, 48), (0.2, 0.2))]


@pytest.mark.parametrize("station", ["ROOM 1", "超音波\u30001", "ROOM\u00a01", "ROOM\u20091"])
def test_station_name_keeps_unicode_spaces(station, read_metadata):
    tags, _ = read_metadata(SpecificCharacterSet="ISO_IR 192", StationName=station)
    assert tags.station == station


@pytest.mark.parametrize(
    ("station", "expected"),
    [(b"A\xe3\x80\x801", "Aã\\x80\\x801"), (b"A\t1", "A\\t1"), (b"ROOM\x10\0\x10\0PN", "ROOM")],
)
def test_station_name_escapes_unprintable_text_and_ends_at_binary_data(station, expected, read_metadata):
    tags, _ = read_metadata(StationName=station)
    assert tags.station == expected


@pytest.mark.parametrize(
    "study_date", ["19000101", "00010101", "19700101", "19800101", "20000101", "99991231", f"{FUTURE_DATE:%Y%m%d}"]
)
def test_real_date_outranks_dummy_date(study_date, read_metadata):
    tags, _ = read_metadata(StudyDate=study_date, ContentDate="20260304")
    assert tags.date == datetime.date(2026, 3, 4)


def test_dummy_date_alone_gives_no_date(read_metadata):
    tags, _ = read_metadata(StudyDate="19000101")
    assert tags.date is None


def build_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Smith^Jane", "Smith, Jane"),
        ("SMITH^JANE^^^", "Smith, Jane"),
        ("smith,  jane", "Smith, Jane"),
        ("Smith^Jane^Q^Dr^RDMS", "Smith, Jane Q"),
        ("MCDONALD-O'NEIL^ann", "McDonald-O'Neil, Ann"),
        ("js^", "JS"),
        ("sono01", "SONO01"),
        (["Smith^Jane", "ADAMS^BO", "SMITH^JANE"], "Adams, Bo; Smith, Jane"),
        ("^^^^", None),
        ("", None),
    ],
)
def test_operator_has_one_readable_spelling(value, expected, read_metadata):
    tags, _ = read_metadata(OperatorsName=value)
    assert tags.operator == expected


@pytest.mark.parametrize(
    ("character_set", "value", "expected"),
    [
        ("ISO_IR 100", "MÜLLER^jörg", "Müller, Jörg"),
        ("ISO_IR 144", "ИВАНОВ^ЮЛИЯ", "Иванов, Юлия"),
        ("ISO_IR 192", "=山田^太郎", "山田, 太郎"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎", "Yamada, Tarou"),
    ],
)
def test_operator_is_decoded_with_the_declared_character_set(character_set, value, expected, read_metadata):
    tags, _ = read_metadata(SpecificCharacterSet=character_set, OperatorsName=value)
    assert tags.operator == expected


def test_operator_falls_back_to_the_identification_sequence(read_metadata):
    codes = [build_item(CodeValue="17", CodeMeaning="SMITH^JANE"), build_item(CodeValue="u42")]
    operators = [build_item(PersonIdentificationCodeSequence=[code]) for code in codes]
    tags, _ = read_metadata(OperatorsName="^", OperatorIdentificationSequence=operators)
    assert tags.operator == "Smith, Jane; U42"


def test_descriptions_include_codes_and_the_worklist_request(read_metadata):
    tags, _ = read_metadata(
        AccessionNumber="A-17",
        StudyDescription="US OB",
        ProcedureCodeSequence=[build_item(CodeValue="76811", CodeMeaning="OB detailed")],
        RequestAttributesSequence=[build_item(RequestedProcedureDescription="Anomaly scan")],
        SeriesDescription="",
    )
    assert tags.accession == "A-17"
    assert dict(tags.descriptions) == {
        "StudyDescription": "US OB",
        "RequestedProcedureDescription": "Anomaly scan",
        "ProcedureCodeSequence": "76811; OB detailed",
    }


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("Growth JANE MUNOZ", "Growth *** ***"),
        ("JaneMuñoz_growth", "***_growth"),
        ("Muñoz^Ana anatomy", "***^*** anatomy"),
        ("NT MRN123456, 123-456", "NT MRN***, ***"),
        ("NT dob 19900203 3/2/90 02.03.1990 3 Feb 1990", "NT dob *** *** *** ***"),
        ("20 week anatomy 76811 on 2026-02-03", "20 week anatomy 76811 on 2026-02-03"),
        ("x" * 250 + " Muñoz", "x" * 250 + " ***"),
    ],
)
@pytest.mark.filterwarnings("ignore:The value length")
def test_patient_identifiers_are_removed_from_descriptions(description, expected, read_metadata):
    patient = {"PatientName": "Muñoz^Jane^Ana", "PatientID": "00123456", "PatientBirthDate": "19900203"}
    tags, _ = read_metadata(SpecificCharacterSet="ISO_IR 192", StudyDescription=description, **patient)
    assert tags.descriptions == (("StudyDescription", expected),)


@pytest.mark.parametrize(
    ("patient", "description", "expected"),
    [
        ({"PatientID": "1"}, "1st trimester, patient 1", "1st trimester, patient ***"),
        ({"PatientName": "Case^11"}, "76811 case 11", "76811 *** ***"),
        ({"PatientBirthDate": "19760813"}, "76813 760813", "76813 ***"),
        ({"PatientName": "Иванова^И"}, "Биометрия ИВАНОВА", "Биометрия ***"),
        ({"PatientName": "王^芳"}, "王芳胎儿超声", "***胎儿超声"),
    ],
)
def test_redaction_keeps_words_and_codes_that_resemble_an_identifier(patient, description, expected, read_metadata):
    tags, _ = read_metadata(SpecificCharacterSet="ISO_IR 192", StudyDescription=description, **patient)
    assert tags.descriptions == (("StudyDescription", expected),)


def test_patient_is_stored_neither_as_accession_nor_as_operator(read_metadata):
    tags, _ = read_metadata(PatientID="P17", AccessionNumber="P17", PatientName="Doe^Jane", OperatorsName="DOE^JANE")
    assert (tags.accession, tags.operator) == (None, None)
