from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from pipeline.core.planes import STANDARD_PLANES
from pipeline.results.drift import DRIFT_COLUMNS, detect_drift
from pipeline.results.schema import IMAGES_SCHEMA, replace_columns

FIRST_DATE = date(2025, 1, 1)
METRICS = ("confidence", "brightness", "grain")
DRIFT_SCHEMA = pa.schema([IMAGES_SCHEMA.field(name) for name in DRIFT_COLUMNS])


def simulate_images(day_count, seed, scanner="a", shifts=None, first_shifted_day=20, **columns):
    """Simulate 5 to 25 studies a day, each of three correlated images, with a random offset for each day.

    Without `columns`, the rows are those of format version 1.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for day_index in range(day_count):
        day_offset = rng.normal(0, 0.15, len(METRICS))
        if shifts and day_index >= first_shifted_day:
            day_offset += [shifts.get(name, 0) for name in METRICS]
        day_columns = {"date": FIRST_DATE + timedelta(day_index), "screened_at": day_index}
        for study_index in range(rng.integers(5, 26)):
            study = f"{scanner}{day_index}-{study_index}"
            study_mean = day_offset + rng.normal(size=len(METRICS))
            image_values = study_mean + rng.normal(0, 0.2, (3, len(METRICS)))
            for image_index, (score_logit, brightness, noise_level) in enumerate(image_values):
                score = 1 / (1 + np.exp(-2 - 2 * score_logit))
                row = {
                    "source": f"{study}-{image_index}",
                    "study": study,
                    "scanner": scanner,
                    "best_of_plane": True,
                    "model": "m",
                    "confidence": score,
                    "plane_score": score if columns else None,
                    "brightness": brightness,
                    "grain": noise_level,
                }
                rows.append(row | day_columns | columns)
    return pa.Table.from_pylist(rows, DRIFT_SCHEMA)


def simulate_plane(plane, day_count=22, seed=2, shifts=None, **columns):
    """Simulate routed rows. Planes differ in brightness by 3 standard deviations, and only the head is graded."""
    plane_index = (*STANDARD_PLANES, "other").index(plane)
    model_columns = {"model": "head"} if plane == "trans-ventricular" else {"model": "classifier", "confidence": None}
    columns = {"plane": plane} | model_columns | columns
    images = simulate_images(day_count, (seed, plane_index), shifts=shifts, **columns)
    return replace_columns(images, brightness=pc.add(images["brightness"], pa.scalar(3 * plane_index, pa.float32())))


def count_days_with_alerts(images, day_count):
    """Replay each day after the tenth."""
    images = images.sort_by("screened_at")
    row_counts = np.searchsorted(images["screened_at"].cast(pa.int64()), range(10, day_count), side="right")
    return sum(bool(detect_drift(images.slice(0, row_count))) for row_count in row_counts)


def get_model_ids_by_date(images):
    return pc.if_else(pc.less(images["date"], FIRST_DATE + timedelta(20)), "old", "new")


def list_alerts(*tables):
    return [(alert.plane, alert.changes) for alert in detect_drift(pa.concat_tables(tables))]


def test_at_most_two_false_alerts_in_200_days():
    assert count_days_with_alerts(simulate_images(210, seed=0), 210) <= 2


def test_at_most_one_false_alert_in_100_days_of_eight_planes():
    images = pa.concat_tables([simulate_plane(plane, 110) for plane in STANDARD_PLANES])
    assert count_days_with_alerts(images, 110) <= 1


@pytest.mark.parametrize(
    ("plane", "expected_change"),
    [("trans-ventricular", "detection confidence is lower"), ("femur", "plane scores are lower")],
)
def test_shift_is_detected_on_its_plane_only(plane, expected_change):
    tables = [simulate_plane(name, shifts={"confidence": -2} if name == plane else None) for name in STANDARD_PLANES]
    assert list_alerts(*tables) == [(plane, (expected_change,))]


def test_changed_mix_of_planes_raises_no_alert():
    darker_planes = pa.concat_tables([simulate_plane(plane) for plane in STANDARD_PLANES[:6]])
    darker_planes = darker_planes.filter(pc.field("date") < FIRST_DATE + timedelta(20))
    femurs = simulate_plane("femur")
    unrelated_images = simulate_plane("other", shifts={"brightness": 3})
    assert list_alerts(darker_planes, femurs, unrelated_images) == []
    pooled_images = pa.concat_tables([darker_planes, femurs])
    assert list_alerts(replace_columns(pooled_images, plane=pa.nulls(len(pooled_images), pa.string())))


def test_new_model_resets_the_baseline_of_its_plane_only():
    heads = simulate_plane("trans-ventricular", shifts={"confidence": -3})
    heads = replace_columns(heads, model=get_model_ids_by_date(heads))
    femurs = simulate_plane("femur", shifts={"brightness": -2}, screened_at=0)
    assert list_alerts(heads, femurs) == [("femur", ("images are darker",))]


def test_frames_rejected_as_another_plane_do_not_count():
    shifts = {"brightness": -2}
    heads = simulate_plane("trans-ventricular", shifts=shifts, reason_codes=["structure_missing"])
    femurs = simulate_plane("femur", shifts=shifts, model="head", confidence=0.1, reason_codes=["other_plane"])
    assert list_alerts(heads, femurs) == [("trans-ventricular", ("images are darker",))]


def test_rows_without_planes_are_followed_beside_routed_rows():
    planeless_images = simulate_images(22, seed=2, shifts={"brightness": 2})
    assert list_alerts(planeless_images, simulate_plane("femur")) == [(None, ("images are brighter",))]


def test_empty_table_has_no_alert():
    assert list_alerts(DRIFT_SCHEMA.empty_table()) == []


@pytest.mark.parametrize(
    ("shifts", "expected_alerts"),
    [
        ({"confidence": -2}, [("b", ("detection confidence is lower",))]),
        ({"brightness": -2, "grain": 2}, [("b", ("images are darker", "images are noisier"))]),
        ({"confidence": 2}, []),
    ],
)
def test_shift_is_detected_within_two_days_on_its_scanner_only(shifts, expected_alerts):
    images = pa.concat_tables([simulate_images(22, seed=1), simulate_images(22, seed=2, scanner="b", shifts=shifts)])
    assert [(alert.scanner_id, alert.changes) for alert in detect_drift(images)] == expected_alerts


def test_new_model_resets_the_baseline():
    images = simulate_images(22, seed=2, shifts={"confidence": -3})
    assert detect_drift(images)
    assert not detect_drift(replace_columns(images, model=get_model_ids_by_date(images)))


def shift_dates(images, first_date):
    dates = [first_date + (value - FIRST_DATE) for value in images["date"].to_pylist()]
    return images.set_column(images.column_names.index("date"), "date", pa.array(dates))


@pytest.mark.parametrize("stray_row_count", [6, 90])
def test_stray_future_dates_do_not_silence_alerts(stray_row_count):
    images = simulate_images(22, seed=2, shifts={"brightness": -2})
    stray_images = shift_dates(simulate_images(3, seed=3), date.today() + timedelta(400))
    stray_images = stray_images.take(np.linspace(0, len(stray_images) - 1, stray_row_count).astype(int))
    [alert] = detect_drift(pa.concat_tables([images, stray_images]))
    assert (alert.date, alert.changes) == (FIRST_DATE + timedelta(21), ("images are darker",))
    assert detect_drift(stray_images) == []


def test_scanner_with_constant_clock_offset_is_monitored():
    images = shift_dates(simulate_images(22, seed=2, shifts={"brightness": -2}), date.today() + timedelta(400))
    assert [alert.changes for alert in detect_drift(images)] == [("images are darker",)]
