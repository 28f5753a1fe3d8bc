from dataclasses import replace

import pytest

from harness import random_qwen_image
from harness.full_size import Bench
from harness.small_checkpoint import make_checkpoint, small_shape


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"), small_shape())


@pytest.fixture(scope="session")
def turbo(tmp_path_factory):
    """In Turbo's layout, and different from the base checkpoint in every dimension."""
    shape = small_shape(
        turbo=True,
        transformer={
            "num_layers": 2,
            "num_attention_heads": 3,
            "attention_head_dim": 20,
            "axes_dims_rope": [4, 6, 10],
            "mlp_ratio": 2,
        },
        vae={
            "base_dim": 6,
            "decoder_base_dim": None,
            "z_dim": 12,
            "dim_mult": [1, 2, 2, 4, 4],
            "num_res_blocks": 2,
            "temperal_downsample": [True, False, True, False],
        },
        text={"hidden_size": 40, "num_hidden_layers": 2, "num_key_value_heads": 4},
        vision={"depth": 3, "deepstack_visual_indexes": [1]},
    )
    return make_checkpoint(tmp_path_factory.mktemp("turbo"), shape)


@pytest.fixture(scope="session")
def resident(checkpoint):
    return Bench(checkpoint, device="cpu")


@pytest.fixture(scope="session")
def sandbox():
    return Bench("sandbox", device="cpu")


@pytest.fixture
def bench(resident):
    resident.engine.cache.clear()
    return resident


@pytest.fixture(scope="session")
def qwen_image(tmp_path_factory):
    return random_qwen_image.make_checkpoint(tmp_path_factory.mktemp("qwen-image"))


@pytest.fixture(scope="session")
def qwen_image_edit(tmp_path_factory):
    """Like 2511, which modulates its references at t = 0."""
    small = random_qwen_image.SMALL
    shape = replace(small, transformer=small.transformer | {"zero_cond_t": True})
    return random_qwen_image.make_checkpoint(tmp_path_factory.mktemp("edit-2511"), shape, edits=True)


@pytest.fixture(scope="session")
def editor(qwen_image_edit):
    return Bench(qwen_image_edit, device="cpu")
