import pytest

from pipeline.core.errors import ConfigError
from pipeline.screening.exam_protocol import AuditSettings, load_exam_protocol
from pipeline.screening.exam_recognition import ExamTypeRecognizer

MINIMAL_TYPES = "exam_types: {growth: {required_planes: [femur]}}\n"

DESCRIPTIONS_BY_TYPES = {
    ("first-trimester",): [
        *("first-trimester", "FirstTrimester", "US OB NT", "n.t. scan", "Nuchal_Translucency", "OB 1ST TRIM"),
        *("11-13+6 wks", "11 - 13 weeks", "76813", "Écho du 1er trimestre", "Ersttrimester-Screening"),
        *("First trimester anatomy", "US morfológico 1º trimestre"),
    ],
    ("growth",): ["growth", "FetalGrowth", "US_OB_BIOMETRY", "CPT76816", "Ecografia de CRECIMIENTO", "TILLVAXT"],
    ("anomaly",): [
        *("anomaly", "OB^Anatomy survey", "20wk scan", "76805", "76811", "ECOGRAFIA MORFOLOGICA", "Feindiagnostik"),
        *("USG polowkowe", "Anatomy and biometry"),
    ],
    ("anomaly", "growth"): ["Anatomy / growth", "20 week growth"],
    (): [
        *("", "US OB", "Patient transfer", "Placenta", "Outgrowth", "768130", "US OB > 20 weeks", "120 weeks"),
        *("Renal anatomy", "Thyroid nodule growth", "US OB 2nd/3rd trimester", "OB follow up anatomy", "OB w/o NT"),
    ],
}


@pytest.fixture(scope="module")
def recognizer():
    return ExamTypeRecognizer(load_exam_protocol().rules)


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text):
        (tmp_path / "exams.yaml").write_text(text)
        return load_exam_protocol(tmp_path / "exams.yaml")

    return write_and_load


@pytest.mark.parametrize(
    ("text", "expected_types"), [(text, types) for types, texts in DESCRIPTIONS_BY_TYPES.items() for text in texts]
)
def test_bundled_keywords(text, expected_types, recognizer):
    assert recognizer.match_exam_types([("StudyDescription", text)]) == set(expected_types)


@pytest.mark.parametrize(
    ("descriptions", "expected_types"),
    [
        ({"StudyDescription": "Anomaly", "ProcedureCodeSequence": "76816", "SeriesDescription": "Kidney"}, {"anomaly"}),
        ({"StudyDescription": "US OB", "ProcedureCodeSequence": "76816", "ProtocolName": "NT"}, {"growth"}),
        ({"ProtocolName": "NT", "SeriesDescription": "Biometry"}, {"first-trimester"}),
        ({"StudyDescription": "US OB", "SeriesDescription": "Biometry"}, {"growth"}),
        ({"StudyDescription": "US renal", "ProtocolName": "OB anatomy"}, set()),
        ({"StudyDescription": "Anatomy or growth", "SeriesDescription": "Biometry"}, {"anomaly", "growth"}),
    ],
)
def test_first_attribute_with_a_keyword_decides(descriptions, expected_types, recognizer):
    assert recognizer.match_exam_types(descriptions.items()) == expected_types


def test_exam_type_matches_its_own_name(load_text):
    protocol = load_text("exam_types: {cervical-length: {required_planes: [Cervix]}, 超音波: {required_planes: femur}}")
    recognizer = ExamTypeRecognizer(protocol.rules)
    assert recognizer.match_exam_types([("StudyDescription", "TV Cervical Length")]) == {"cervical-length"}
    assert recognizer.match_exam_types([("StudyDescription", "胎児超音波検査")]) == {"超音波"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "exam_types: Field required"),
        ("exam_types:", "exam_types: define at least one exam type"),
        ("exam_types: {a: {required_planes: []}}", "a.required_planes: list at least one plane"),
        ("exam_types: {a: {required_planes: [femur, Femur]}}", "a.required_planes: femur is given twice"),
        (
            "exam_types: {a: {required_planes: [spine]}}",
            "'spine' is not a standard plane; expected one of mid-sagittal",
        ),
        ("exam_types: {a: {required_planes: [other]}}", "'other' is not a standard plane"),
        ("exam_types: {a: {required_planes: [femur], keywords: [b, '-']}}", "keywords[1]: a keyword must contain"),
        ("exam_types: {a: {required_planes: [femur], keywords: [null]}}", "keywords[0]: a keyword must contain"),
        ("exam_types: {a: {required_planes: [femur], keyword: [b]}}", "the nearest valid key is keywords"),
        ("exam_types: {'-': {required_planes: [femur]}}", "the name of an exam type must contain"),
        ("exam_types: {a: {required_planes: [femur]}, A: {required_planes: [femur]}}", "'A' identifies both a and A"),
        (
            "exam_types: {a: {required_planes: [femur], keywords: [B]}, b: {required_planes: [femur]}}",
            "'b' identifies both a and b",
        ),
        (MINIMAL_TYPES + "excluded_keywords: [Growth]", "'Growth' is in excluded_keywords, but also identifies"),
        (MINIMAL_TYPES + "planes: {spine: m}", "planes: 'spine' is not a standard plane"),
        (MINIMAL_TYPES + "planes: {femur: m, Femur: n}", "planes: femur is given twice"),
        (MINIMAL_TYPES + "planes: {femur: }", "planes.femur: name the model"),
        (MINIMAL_TYPES + "planes: {femur: {modle: m}}", "the nearest valid key is model"),
    ],
)
def test_invalid_protocol_is_rejected(text, expected_message, load_text):
    with pytest.raises(ConfigError) as caught:
        load_text(text)
    assert expected_message in str(caught.value)


def test_relative_paths_are_resolved_from_the_file(load_text, tmp_path):
    (tmp_path / "classifier").mkdir()
    planes = """
planes:
  femur: {model: models/femur, protocol: femur.yaml}
  abdomen: s3://bucket/abdomen
  trans-ventricular: {model: fetal-head, protocol: fetal-head}
  mid-sagittal: frist-trimester
"""
    protocol = load_text(f"{MINIMAL_TYPES}classifier: classifier{planes}")
    assert protocol.classifier == str(tmp_path / "classifier")
    assert [(grading.model, grading.protocol) for grading in protocol.planes.values()] == [
        (str(tmp_path / "models/femur"), str(tmp_path / "femur.yaml")),
        ("s3://bucket/abdomen", None),
        ("fetal-head", "fetal-head"),
        ("frist-trimester", None),
    ]


def test_forced_exam_type_must_be_defined():
    protocol = load_exam_protocol()
    assert AuditSettings(protocol, "First_Trimester").exam_type == "first-trimester"
    with pytest.raises(ConfigError, match=r"unknown exam type 'dating'; .* first-trimester, growth, anomaly"):
        AuditSettings(protocol, "dating")
