"""The exams of the demo's synthetic sites, and the exam protocol that audits them."""

import datetime
from typing import NamedTuple

from pipeline.data.synthetic.studies import SyntheticFrame, SyntheticStudy, create_stills

GRADED_PLANE = "four-chamber"
_GROWTH_PLANES = ("trans-thalamic", "abdomen", "femur")
_ANOMALY_PLANES = ("trans-cerebellar", GRADED_PLANE, "abdomen", "femur")

EXAM_PROTOCOL_YAML = f"""\
# The exam protocol of `sonofleet demo`. It lists only planes that can be simulated, and is not for real exams.
planes:
  {GRADED_PLANE}: phantom
exam_types:
  growth:
    required_planes: [{", ".join(_GROWTH_PLANES)}]
  anomaly:
    required_planes: [{", ".join(_ANOMALY_PLANES)}]
"""

_DESCRIPTIONS = {_GROWTH_PLANES: "US fetal growth (synthetic)", _ANOMALY_PLANES: "US fetal anomaly (synthetic)"}
_OPERATORS = ("Sonographer A", "Sonographer B", "Sonographer C")
_STATIONS = ("ROOM1", "ROOM2")


class DemoExam(NamedTuple):
    """A study, and the required planes of which it has no standard frame."""

    study: SyntheticStudy
    missing_planes: frozenset[str]


class _ExamPlan(NamedTuple):
    age_days: int
    operator_index: int
    required_planes: tuple[str, ...]
    omitted_plane: str | None = None
    occluded_classes: tuple[str, ...] = ()
    has_clip: bool = False


_EXAM_PLANS = (
    _ExamPlan(95, 0, _GROWTH_PLANES),
    _ExamPlan(88, 1, _ANOMALY_PLANES, omitted_plane="trans-cerebellar"),
    _ExamPlan(64, 2, _ANOMALY_PLANES, occluded_classes=("LV", "RV")),
    _ExamPlan(57, 1, _GROWTH_PLANES),
    _ExamPlan(33, 0, _ANOMALY_PLANES),
    _ExamPlan(26, 2, _GROWTH_PLANES),
    _ExamPlan(1, 0, _ANOMALY_PLANES, has_clip=True),
    _ExamPlan(1, 1, _GROWTH_PLANES, omitted_plane="femur"),
    _ExamPlan(1, 2, _ANOMALY_PLANES, occluded_classes=("LA", "RA")),
    _ExamPlan(1, 2, _GROWTH_PLANES),
)


def plan_demo_exams(scanner_name: str, site_index: int, today: datetime.date) -> list[DemoExam]:
    """Return the exams of the site with the simulated scanner `scanner_name`. The latest are from yesterday.

    Each `site_index` leaves out a different one of the older exams, and assigns the operators in another order.
    """
    plans = [plan for index, plan in enumerate(_EXAM_PLANS) if index != site_index]
    exams = []
    for index, plan in enumerate(plans):
        study = SyntheticStudy(
            accession=f"{scanner_name.upper()}-{index + 1:03}",
            description=_DESCRIPTIONS[plan.required_planes],
            date=today - datetime.timedelta(days=plan.age_days),
            files=_plan_files(plan),
            operator=_OPERATORS[(plan.operator_index + site_index) % len(_OPERATORS)],
            scanner_name=scanner_name,
            station=_STATIONS[index % len(_STATIONS)],
        )
        shown_planes = {frame.plane for frames in study.files for frame in frames if not frame.occluded_classes}
        exams.append(DemoExam(study, frozenset(plan.required_planes) - shown_planes))
    return exams


def _plan_files(plan: _ExamPlan) -> tuple[tuple[SyntheticFrame, ...], ...]:
    planes = [plane for plane in plan.required_planes if plane != plan.omitted_plane]
    if GRADED_PLANE not in planes:
        return create_stills(*planes)
    planes.remove(GRADED_PLANE)
    heart_frames: tuple[SyntheticFrame, ...] = (SyntheticFrame(GRADED_PLANE, plan.occluded_classes),)
    if plan.has_clip:
        # A sweep from the abdomen up to the heart, which is then the exam's only image of either.
        planes.remove("abdomen")
        heart_frames = (SyntheticFrame("abdomen"), *heart_frames)
    return (*create_stills(*planes), heart_frames)
