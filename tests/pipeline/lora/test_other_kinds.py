"""LoKr and LoHa, against the plain LoRA that makes the same change."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from harness.full_size import Bench
from harness.random_checkpoint import RandomLoras
from harness.small_checkpoint import pixels
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Limits
from inkmill.pipeline.kernels.operands import FullUpdate
from inkmill.pipeline.lora import thin
from inkmill.pipeline.lora.format import adapted_layers, layer_targets
from inkmill.pipeline.lora.store import LinkedFolder, StoredLoras
from inkmill.pipeline.weights.headers import parse_header

JOB = {"width": 64, "height": 64, "num_inference_steps": 2}


class Files(dict):
    def versions(self):
        return {name: hash(data) for name, data in self.items()}

    read = dict.get


def adapter_and_twin(kind, layouts):
    """Its change to each layer, as LyCORIS defines it, and the same as a LoRA of full rank."""
    generator = torch.Generator().manual_seed(0)
    adapter, twin = {}, {}

    def random(*shape):
        return torch.randn(shape, generator=generator) / shape[1] ** 0.5

    for layout in layouts.values():
        for layer, columns in layout.parts.items():
            inner = layout.inner
            if kind == "loha":
                own = {f"hada_w{side}_a": random(columns, 4) for side in (1, 2)}
                own |= {f"hada_w{side}_b": random(4, inner) for side in (1, 2)}
                change = (own["hada_w1_a"] @ own["hada_w1_b"]) * (own["hada_w2_a"] @ own["hada_w2_b"]) * 2 / 4
            elif kind == "lokr":
                own = {"lokr_w1": random(2, 4), "lokr_w2": random(columns // 2, inner // 4) / 4}
                change = torch.kron(own["lokr_w1"], own["lokr_w2"])
            else:
                own = {"lokr_w1": random(2, 4), "lokr_w2_a": random(columns // 2, 8)}
                own["lokr_w2_b"] = random(8, inner // 4)
                change = torch.kron(own["lokr_w1"], own["lokr_w2_a"] @ own["lokr_w2_b"]) * 2 / 8
            own["alpha"] = torch.tensor(2.0)
            adapter |= {f"lycoris_{layer.replace('.', '_')}.{role}": each for role, each in own.items()}
            twin |= {f"{layer}.lora_A.weight": torch.eye(inner), f"{layer}.lora_B.weight": change}
    return save(adapter), save(twin)


@pytest.fixture(scope="module", params=["fp32", "int8"])
def adapted(request, qwen_image):
    files = Files(placeholder=b"")
    return Bench(qwen_image, files, device="cpu", precision=request.param), files, request.param


@pytest.mark.parametrize("kind", ["lokr", "factored-lokr", "loha"])
@pytest.mark.parametrize("most_rank", [0, 10**6])
def test_it_draws_what_the_same_change_as_a_plain_lora_draws(adapted, kind, most_rank, monkeypatch):
    bench, files, precision = adapted
    monkeypatch.setattr(thin, "MOST_THIN_RANK", most_rank)
    layouts = bench.model.architecture.layouts()
    name = f"{kind}-{most_rank}"
    files[name], files["twin"] = adapter_and_twin(kind, layouts)
    files["plain"] = RandomLoras(layouts, rank=4).read("")
    beside = {"name": "plain", "scale": 0.5}
    bench.engine.cache.clear()
    task = bench.start(**JOB, loras=[{"name": name, "scale": 2}, beside])
    assert {isinstance(each, FullUpdate) for each in task.recipe.adapter.updates.values()} == {not most_rank}
    drawn = pixels(bench.finish(task)[0]).astype(float)
    twin = pixels(bench.draw(**JOB, loras=[{"name": "twin", "scale": 2}, beside]))
    effect = np.abs(drawn - pixels(bench.draw(**JOB, loras=[beside]))).mean()
    assert np.abs(drawn - twin).mean() < effect * (0.002 if precision == "fp32" else 0.2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lokr_w2": torch.ones(3, 3)}, "where this model's layer is"),
        ({"lokr_w2": torch.ones(3)}, "make no matrix"),
        ({"lora_down.weight": torch.ones(3, 3)}, "several adapters"),
    ],
)
def test_factors_that_do_not_fit_are_refused_from_the_header(adapted, changes, words):
    bench, files, _ = adapted
    tensors = load(adapter_and_twin("lokr", bench.model.architecture.layouts())[0])
    layer = next(iter(tensors)).partition(".")[0]
    files["unfit"] = save(tensors | {f"{layer}.{role}": each for role, each in changes.items()})
    with pytest.raises(InputError, match=words):
        bench.task(**JOB, loras=[{"name": "unfit"}])


@pytest.mark.parametrize(("rank", "scale", "slowdown"), [(16, 1, 1), (17, 1, 2), (17, 0, 1)])
def test_an_adapter_that_doubles_a_pass_doubles_the_price_of_a_step(
    qwen_image, tmp_path, rank, scale, slowdown
):
    model = open_model(str(qwen_image), None, Limits())
    layout = next(iter(model.architecture.layouts().values()))
    layer, columns = next(iter(layout.parts.items()))
    shapes = {"a": (columns, rank), "b": (rank, layout.inner)}
    factors = {f"{layer}.hada_w{side}_{half}": torch.ones(shapes[half]) for side in "12" for half in "ab"}
    (tmp_path / "loha.safetensors").write_bytes(save(factors))
    store = StoredLoras(LinkedFolder(str(tmp_path)))
    model = open_model(str(qwen_image), None, Limits(), store)

    def cost(**fields):
        return model.plan(model.parse(JOB | {"prompt": "a"} | fields), []).cost

    assert cost(loras=[{"name": "loha", "scale": scale}]) == cost(num_inference_steps=2 * slowdown)
    store.versions = Mock(wraps=store.versions)
    cost(loras=[{"name": "loha", "scale": scale}])
    assert store.versions.call_count == 1  # For an upload, each lists the store.


def test_pefts_alpha_is_in_its_configuration(adapted):
    layouts = adapted[0].model.architecture.layouts()
    data = RandomLoras(layouts).read("loha")
    config = json.dumps({"peft_type": "LOHA", "alpha": 4, "r": 16}).encode()
    layers = adapted_layers(parse_header(lambda count: data[:count]), config, layer_targets(layouts))
    assert {layer.usual_alpha / layer.divisor for layer in layers} == {0.25}
