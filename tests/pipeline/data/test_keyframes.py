import numpy as np

from pipeline.data.keyframes import DistinctFrames, cluster_thumbnails, select_keyframes


def test_near_duplicates_form_one_cluster_and_brief_section_forms_another():
    rng = np.random.default_rng(0)
    thumbnails = rng.normal(0, 0.3, (300, 768)) + 80
    thumbnails[200:202] += rng.normal(0, 20, 768)
    assert cluster_thumbnails(range(0, 600, 2), thumbnails) == {
        0: [index for index in range(0, 600, 2) if index not in (400, 402)],
        400: [400, 402],
    }


def test_keyframe_search_finds_best_frame_with_few_previews():
    scored_indices = []

    def score_frames(indices):
        scored_indices.extend(indices)
        return {index: -abs(index - 1234) for index in indices}

    # A steady sweep, in which the brightness changes with time.
    thumbnails = np.repeat(np.linspace(0, 255, 2000)[:, None], 768, axis=1)
    assert 1234 in select_keyframes(DistinctFrames(list(range(2000)), thumbnails), score_frames)
    assert len(set(scored_indices)) == len(scored_indices) < 80
