"""Named adaptation configurations. `AdaptationConfig` is defined with the manifest, which records it."""

from pipeline.models.provenance import AdaptationConfig, Schedule

ADAPTATION_RECIPES = {
    "default": AdaptationConfig(schedule=Schedule(step_count=240, batch_size=4, learning_rate=1e-3, ema_fraction=0.12)),
    "paper": AdaptationConfig(
        schedule=Schedule(
            step_count=10_000,
            batch_size=6,
            optimizer="sgd",
            learning_rate=0.04,
            weight_decay=1e-4,
            # The paper's EMA decay of 0.9996 has a time constant of a quarter of its run.
            ema_fraction=0.25,
        ),
        calibrate=False,
        trainable_layers="all",
        pseudo_labels="weak-view",
        score_threshold=0.8,
        strong_view="paper",
        box_weight=0,
    ),
}

CLASSIFIER_SCHEDULE = Schedule(step_count=100, batch_size=64, optimizer="sgd", learning_rate=0.6, weight_decay=0)
"""The schedule for the plane classifier, in every recipe. A step runs no network, so it takes about a millisecond."""
