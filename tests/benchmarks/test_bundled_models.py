from pathlib import Path

import numpy as np

from benchmarks.bundled_models.coco_sets import LabeledFile, LabeledObject, exclude_patients, write_coco
from benchmarks.bundled_models.derived_structures import derive_outlines
from pipeline.data.annotations.coco import read_coco


def draw_ellipse(center_xy, radii_xy):
    angles = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * radii_xy + center_xy


def test_septum_lies_between_the_ventricles_and_the_crux_between_all_chambers():
    outlines = derive_outlines(
        {
            "LV": draw_ellipse((80, 60), (15, 35)),
            "RV": draw_ellipse((120, 60), (15, 35)),
            "LA": draw_ellipse((80, 120), (15, 15)),
            "RA": draw_ellipse((120, 120), (15, 15)),
        }
    )
    septum_min_xy, septum_max_xy = outlines["VS"].min(axis=0), outlines["VS"].max(axis=0)
    np.testing.assert_allclose((septum_min_xy + septum_max_xy) / 2, [100, 60], atol=1)
    assert 80 < septum_min_xy[0] < 95
    np.testing.assert_allclose(outlines["CR"].mean(axis=0), [100, 98], atol=3)


def test_written_labels_keep_outlines_and_unlabeled_classes_and_omit_excluded_patients(tmp_path):
    objects = [
        LabeledObject.from_outline("LV", draw_ellipse((30, 40), (10, 20))),
        LabeledObject("DAO", (0, 0, 90, 80), is_crowd=True),
    ]
    files = [LabeledFile(Path(f"/images/Patient{number}_1.jpg"), objects) for number in (1, 12)]
    path = write_coco(tmp_path / "labels.json", exclude_patients(files, {"Patient1"}), ["DAO", "LV"])

    (image,) = read_coco(path).images
    assert image.name == "/images/Patient12_1.jpg"
    np.testing.assert_allclose(image.boxes.xyxy, [[20, 20, 40, 60]])
    assert image.outlines[0].shape == (80, 2)
    assert image.crowd_boxes.labels.tolist() == [0]
