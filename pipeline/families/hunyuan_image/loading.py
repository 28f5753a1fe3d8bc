"""Builds HunyuanImage's decoder, one expert at a time, so that only the result has to fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.device.operations import free_bytes
from inkmill.pipeline.diffusion.parts import TOKEN_BUDGET, Parts
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.families.hunyuan_image.config import ModelConfig
from inkmill.pipeline.families.hunyuan_image.memory import Budget
from inkmill.pipeline.kernels.experts import Router
from inkmill.pipeline.kernels.experts_check import ExpertShape, check_experts
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.interface import Kernels
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.select import DeviceSetup, choose_setup
from inkmill.pipeline.networks.language.decoder import Layer, LayerLoader, Projection, pair_neighbours
from inkmill.pipeline.networks.language.expert_store import Expert, ExpertStore
from inkmill.pipeline.networks.language.mixture import Mixture
from inkmill.pipeline.networks.language.model import LanguageModel, Names
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.weights.files import index_files, weight_files
from inkmill.pipeline.weights.layouts import Layout
from inkmill.pipeline.weights.stored import StoredWeights, Weights

_NAMES = Names("model", words="wte", final_norm="ln_f", head="lm_head.weight")


def open_part(
    checkpoint: Checkpoint, options: EngineOptions, part: str, device: torch.device, dtype: torch.dtype
) -> Weights:
    """All the parts are in the same shards."""
    checkpoint.fetch("*.safetensors", "*.safetensors.index.json")
    tensors = index_files("", weight_files(checkpoint.folder))
    own = {name: tensor for name, tensor in tensors.items() if _part_of(name) == part}
    return StoredWeights(checkpoint.folder, device, dtype, tensors=own, memory_gib=options.memory_gib)


def _part_of(name: str) -> str | None:
    if name.startswith("vision_model.head."):  # It pools a picture's rows, which the decoder reads whole.
        return None
    if name.endswith(".gate.wg.weight"):
        return "routers"
    first = name.partition(".")[0]
    known = {"vae": "vae", "vision_model": "vision", "vision_aligner": "vision"}
    return known.get(first, "transformer" if first in ("model", "lm_head") else "ends")


def load_decoder(config: ModelConfig, parts: Parts) -> tuple[LanguageModel, MatrixLoader, ExpertStore]:
    kernels = _kernels(config, parts.setup)
    check_experts(kernels, parts.device, _expert_shape(config), parts.setup.format)
    budget = Budget(config, parts.options)
    host_share = 0.0
    if parts.options.offload:
        host_share = min(1, budget.host_share(free_bytes(parts.device, parts.options.memory_gib)))
    loader = MatrixLoader(parts.weights("transformer"), parts.device, kernels, parts.setup.format, parts.kept)
    routers = parts.opener("routers", parts.device, torch.float32)
    store = ExpertStore(parts.device)
    model = LanguageModel(config, loader, _NAMES, _Layers(budget, parts, routers, store, host_share).load)
    first = model.decoder.layers[0]
    kernels.check_products([first.qkv.matrix, first.out], 3 * TOKEN_BUDGET)
    for each in (routers, loader.weights, store):
        each.finish()
    return model, loader, store


@torch.inference_mode()
def try_layer(config: ModelConfig, options: EngineOptions) -> str:
    """For `inkmill doctor`. Raises SetupError."""
    setup = choose_setup(options)
    kernels = _kernels(config, setup)
    errors = check_experts(kernels, setup.device, _expert_shape(config), setup.format)
    if not errors:
        return "The plain kernels are in use."
    return f"The {kernels.name} kernels are within {max(errors.values()):.1%} of their plain twins."


def _kernels(config: ModelConfig, setup: DeviceSetup) -> Kernels:
    # Hopper's tiles must not straddle the queries, the keys and the values.
    width = math.gcd(config.hidden_size, config.key_width)
    return setup.kernels(config.head_dim, width, config.rms_norm_eps, config.shared_heads, late_gains=True)


def _expert_shape(config: ModelConfig) -> ExpertShape:
    return ExpertShape(
        config.hidden_size,
        config.moe_intermediate_size[0],
        config.key_width,
        config.num_experts[0],
        config.moe_topk[0],
        config.num_shared_expert[0],
    )


@dataclass(frozen=True)
class _Layers:
    budget: Budget
    parts: Parts
    routers: Weights
    store: ExpertStore
    host_share: float

    def load(self, load: LayerLoader) -> Layer:
        config = self.budget.config
        width = config.hidden_size
        index = int(load.at.rpartition(".")[2])
        gain = load.vector("input_layernorm.weight", width).float()
        mlp = self._mixture(load, index)
        sides = [
            load.vector(f"self_attn.{side}_layernorm.weight", config.head_dim) for side in ("query", "key")
        ]
        gains = torch.stack([pair_neighbours(side, config.head_dim) for side in sides]).float()
        layout = Layout(width, {f"{load.at}.self_attn.qkv_proj": config.query_width + 2 * config.key_width})
        (qkv,) = replace(load.matrices, reorder=self._ungrouped).streams({"": layout})
        return Layer(
            Projection(qkv, gain), gains, load.output("self_attn", "o_proj", config.query_width), mlp
        )

    def _ungrouped(self, _layer: str, rows: Tensor) -> Tensor:
        """As stored, each head of keys stands with its queries and its values."""
        config = self.budget.config
        groups = rows.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
        queries, keys, values = (
            side.flatten(0, 2) for side in groups.split([config.shared_heads, 1, 1], dim=1)
        )
        return torch.cat([pair_neighbours(torch.cat([queries, keys]), config.head_dim), values])

    def _mixture(self, load: LayerLoader, index: int) -> Mixture:
        config = self.budget.config
        group = self.parts.group
        at = f"{load.at}.mlp"
        own = self.budget.own_experts(index, group.rank if group else 0)
        on_host = math.ceil(self.host_share * len(own))
        layer = self.store.add(own, self._experts(load, index, own), on_host)
        gain = load.vector("post_attention_layernorm.weight", config.hidden_size).float()
        weights = self.routers.take(f"{at}.gate.wg.weight", config.num_experts[index], config.hidden_size)
        choices = (config.moe_topk[index], config.num_shared_expert[index])
        router = Router.of(weights * gain, load.matrices.kernels.dtype, *choices)
        return Mixture(gain, router, self.store, layer, group.total if group else None)

    def _experts(self, load: LayerLoader, index: int, own: range) -> Iterator[Expert]:
        """Those of other ranks are checked, and not read."""
        config = self.budget.config
        weights = load.matrices.weights
        width = config.hidden_size
        hidden = config.moe_intermediate_size[index]
        routed = config.num_experts[index]
        stored = {f"{load.at}.mlp.experts.{number}": range(number, number + 1) for number in range(routed)}
        stored[f"{load.at}.mlp.shared_mlp"] = range(routed, config.experts(index))
        form = load.matrices.kept.format_for(load.matrices.wanted, *stored)
        wanted = {name: numbers for name, numbers in stored.items() if set(numbers) & set(own)}
        for name, numbers in stored.items():
            if name not in wanted:
                weights.skip(f"{name}.gate_and_up_proj.weight", 2 * len(numbers) * hidden, width)
                weights.skip(f"{name}.down_proj.weight", width, len(numbers) * hidden)
        for name, numbers in wanted.items():
            down = weights.take(f"{name}.down_proj.weight", width, len(numbers) * hidden)
            both = weights.take(f"{name}.gate_and_up_proj.weight", 2 * len(numbers) * hidden, width)
            values, gates = both.view(2, len(numbers), hidden, width)  # SiLU goes on the second half.
            for number, gate, value, out in zip(
                numbers, gates, values, down.split(hidden, dim=1), strict=True
            ):
                if number in own:
                    yield _matrix(load, torch.cat([gate, value]), form), _matrix(load, out.contiguous(), form)


def _matrix(load: LayerLoader, weight: Tensor, form: Format) -> Operand:
    kernels = load.matrices.kernels
    matrix = kernels.operand(weight, form)
    return matrix._replace(data=kernels.arrange(matrix.data))
