from collections import OrderedDict

import pytest
import torch
import torchvision

from pipeline.core.errors import ConfigError
from pipeline.models.layers.backbone import ResNetFPN


@pytest.mark.parametrize("name", ["resnet18-slim", "resnet50"])
@torch.no_grad()
def test_forward_equals_torchvision_blocks(name):
    torch.manual_seed(0)
    backbone = ResNetFPN(name, 8).eval()
    resnet = backbone.resnet
    batch = torch.randn(2, 1, 64, 64)

    features = resnet.maxpool(resnet.relu(resnet.bn1(resnet.conv1(batch))))
    stage_outputs = OrderedDict()
    for stride, stage in {"4": resnet.layer1, "8": resnet.layer2, "16": resnet.layer3, "32": resnet.layer4}.items():
        features = stage(features)
        stage_outputs[stride] = features

    torch.testing.assert_close(backbone(batch), dict(backbone.pyramid(stage_outputs)), atol=0, rtol=0)


def test_pretrained_weights_of_another_architecture_are_rejected():
    weights = torchvision.models.resnet18().state_dict()
    with pytest.raises(ConfigError, match=r"layer1\.2\.conv1\.weight is missing"):
        ResNetFPN("resnet34", 8).load_pretrained(weights)
    with pytest.raises(ConfigError, match=r"has shape \(64, 64, 3, 3\), expected \(64, 64, 1, 1\)"):
        ResNetFPN("resnet50", 8).load_pretrained(weights)
