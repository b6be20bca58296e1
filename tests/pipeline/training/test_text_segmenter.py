import numpy as np
import torch
from PIL import Image

from pipeline.data import text_segmentation
from pipeline.training.text_segmenter import save_weights, train_network
from tests.support.environment import skip_unless
from tests.support.layouts import SYSTEM_FONT_PATHS
from tests.support.speckle import generate_speckle


def test_saved_weights_give_logits_of_trained_network(tmp_path):
    skip_unless(SYSTEM_FONT_PATHS, "the DejaVu fonts")
    image = generate_speckle((160, 200))
    network = train_network([Image.fromarray(image)], SYSTEM_FONT_PATHS, 4, np.random.default_rng(0))
    save_weights(network, tmp_path / "weights")

    actual = text_segmentation.predict_logits(image, text_segmentation.load_weights(tmp_path / "weights"))

    features = torch.from_numpy(text_segmentation.compute_input_features(image)).permute(2, 0, 1)
    expected = network(features[None])[0, 0].detach().numpy()
    assert expected.std() > 0.01
    np.testing.assert_allclose(actual, expected, atol=0.005)
