from collections import Counter
from types import SimpleNamespace

from actors.fleet.adaptation_summary import summarize_routed_adaptations
from actors.training.adaptation_result import SiteAdaptations
from jobs.common.fleet import format_adaptation_summary
from pipeline.fleet.summary import SiteSummary

PLANES = ("mid-sagittal", "four-chamber", "trans-ventricular")


def make_result(model_id, image_count, rejection_reason=None):
    return SimpleNamespace(
        selected_model=SimpleNamespace(id=model_id),
        split=SimpleNamespace(image_count=image_count, failure_counts=Counter(truncated=3)),
        gate_decision=SimpleNamespace(accepted=rejection_reason is None, reason=rejection_reason),
    )


def test_routed_summary_has_outcome_and_current_model_of_classifier_and_each_plane():
    parent = SimpleNamespace(id="aaaaaaaa")
    parents = SimpleNamespace(graders=dict.fromkeys(PLANES, SimpleNamespace(model=parent)), classifier=parent)
    results = {"mid-sagittal": make_result("bbbbbbbb", 30), "four-chamber": make_result("aaaaaaaa", 40, "fewer boxes")}
    results["classifier"] = make_result("cccccccc", 50)
    adaptations = SiteAdaptations(results=results, skip_reasons={"trans-ventricular": "too few images"})

    summary_json = summarize_routed_adaptations(adaptations, parents).model_dump_json(exclude_none=True)

    assert format_adaptation_summary(SiteSummary.model_validate_json(summary_json)).split("; ") == [
        "adapted on 70 images, 3 failed",
        "classifier on 50 images: the gate accepted the candidate (model cccccccc is current)",
        "mid-sagittal on 30 images: the gate accepted the candidate (model bbbbbbbb is current)",
        "four-chamber on 40 images: the gate kept the parent: fewer boxes (model aaaaaaaa is current)",
        "trans-ventricular: skipped: too few images (model aaaaaaaa is current)",
    ]
