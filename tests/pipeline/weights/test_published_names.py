"""What our networks ask for at full size, against DiffSynth-Studio's hashes of the real files."""

import hashlib

import pytest
import torch

from harness.full_size import configuration
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.device.cache import Cache
from inkmill.pipeline.diffusion.parts import Parts
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.qwen_image import modulation
from inkmill.pipeline.family import Limits
from inkmill.pipeline.kernels.formats import KeptLayers
from inkmill.pipeline.kernels.select import DeviceSetup
from inkmill.pipeline.weights.stored import BlankWeights

QWEN_IMAGE = {
    "transformer": "0319a1cb19835fb510907dd3367c95ff",
    "text_encoder": "8004730443f55db63092006dd9f7110e",
    "vae": "ed4ea5824d55ec3107b09815e318123a",
}
PUBLISHED = {
    "qwen-image-2.1": {
        "transformer": "4c9f4f5bdeb5c737742ad8e4080221d1",
        "text_encoder": "2d11bf14bba8b4e87477c8199a895403",
        "vae": "959403bfea52f7c5a3ccf82274f7e9ef",
    },
    "qwen-image": QWEN_IMAGE,
    "qwen-image-edit": QWEN_IMAGE,
}


def published_hash(shapes):
    words = [*shapes, *(f"{name}:{'_'.join(map(str, shape))}" for name, shape in shapes.items())]
    return hashlib.md5(",".join(sorted(words)).encode()).hexdigest()


@pytest.mark.parametrize("family", PUBLISHED)
def test_our_tensors_names_and_shapes_are_those_of_the_real_files(family, monkeypatch):
    monkeypatch.setattr(modulation, "on_host", lambda matrix: matrix)  # These tensors have no data to move.
    asked = {}

    def open_blank(part, device, dtype):
        return asked.setdefault(part, BlankWeights(device, dtype))

    setup = DeviceSetup(torch.device("meta"), "meta", None, torch.bfloat16, "bf16", "bf16", None)
    architecture = open_model(str(configuration(family)), None, Limits()).architecture
    architecture.load(Parts(EngineOptions(), setup, open_blank, Cache(0), KeptLayers(()), None))
    assert {part: published_hash(weights.shapes) for part, weights in asked.items()} == PUBLISHED[family]
