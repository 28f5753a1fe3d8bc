"""Qwen3-VL's language model, run one stretch at a time so that earlier stretches can be kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3VLConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

from inkmill.pipeline.families.qwen_image_21.config import SLOT_PIXELS
from inkmill.pipeline.kernels.formats import Fp8Choice
from inkmill.pipeline.kernels.graphs import Graphs
from inkmill.pipeline.kernels.pack import Lane, Pack, Plane, Segment, joined, lay_out
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.networks.qwen_vl.layers import LANGUAGE, LayerLoader
from inkmill.pipeline.networks.qwen_vl.vision import VisionFeatures, VisionTower
from inkmill.pipeline.pictures.sizes import Size
from inkmill.pipeline.timeline import upload
from inkmill.pipeline.weights.stored import Weights

GRAPH_ROWS = 256  # most prompts, and each written token


@dataclass(frozen=True)
class Reading:
    """What later stretches need of one that has been read."""

    segment: Segment
    end_position: int

    @property
    def nbytes(self) -> int:
        return self.segment.nbytes


class Encoder:
    def __init__(
        self,
        config: Qwen3VLConfig,
        weights: Weights,
        device: torch.device,
        kernels: PlainKernels,
        fp8: Fp8Choice | None = None,
        offload: bool = False,
        writes: bool = False,
    ) -> None:
        text: Any = config.text_config
        self._device, self._kernels, self._offloaded = device, kernels, offload
        self._tower = VisionTower(config, weights, device)
        loader = LayerLoader(text, weights, device, kernels, fp8, offload)
        self._layers = [loader.layer(index) for index in range(text.num_hidden_layers)]
        self._final_gain = weights.take(f"{LANGUAGE}.norm.weight", text.hidden_size).to(device)
        table = (text.vocab_size, text.hidden_size)
        self._words = self._head = weights.take(f"{LANGUAGE}.embed_tokens.weight", *table).to(device)
        if writes and not config.tie_word_embeddings:
            self._head = weights.take("lm_head.weight", *table).to(device)
        weights.skip("lm_head.weight", *table, required=False)
        weights.finish()

        self._rotary = Qwen3VLTextRotaryEmbedding(text).to(device)
        self._key_width = text.num_key_value_heads * text.head_dim
        self._open_gate = torch.ones(text.hidden_size, device=device)
        self._graphs = Graphs(kernels, self._forward)

    def record_graphs(self) -> None:
        if self._offloaded:  # fetching the layers takes far longer than launching them
            return
        for rows in range(GRAPH_ROWS, 0, -self._kernels.block_rows):
            pack = self._pack(_positions(0, rows, None), earlier=())
            self._graphs.record(pack, self._words.new_zeros(rows, self._words.shape[1]))

    def see(self, patches: Tensor, size: Size) -> VisionFeatures:
        return self._tower.see(patches, size)

    def read(
        self,
        ids: Sequence[int] | Tensor,
        sight: VisionFeatures | None,
        earlier: Sequence[Reading],
        absorb: bool = False,
    ) -> tuple[Tensor, Reading]:
        """Read text, and then any picture. Gives the text's states from before the final norm.

        With `absorb`, the reading holds the earlier ones too, and so stands for them all.
        """
        positions = _positions(earlier[-1].end_position if earlier else 0, len(ids), sight)
        pack = self._pack(positions, earlier)
        x = self._words.new_zeros(pack.rows, self._words.shape[1])
        x[: len(ids)] = self._words[
            ids if isinstance(ids, Tensor) else upload(torch.tensor(ids), self._device)
        ]
        if sight is None:
            x, keys, values = self._graphs(pack, x)
        else:
            slots = x[len(ids) : positions.shape[1]].copy_(sight.embeddings)
            x, keys, values = self._forward(pack, x, slots, sight.deep)
        segments = [*(pack.lanes[0].prefix if absorb else ()), Segment(Plane(keys), Plane(values))]
        return x[: len(ids)], Reading(joined(segments), int(positions.max()) + 1)

    def likeliest(self, states: Tensor) -> Tensor:
        """The token that follows these, as [1] on the device."""
        normed = functional.rms_norm(states[-1:], states.shape[1:], self._final_gain, self._kernels.eps)
        return functional.linear(normed, self._head).argmax(dim=1)

    def _pack(self, positions: Tensor, earlier: Sequence[Reading]) -> Pack:
        kernels, in_fp32 = self._kernels, self._open_gate
        halves = self._rotary(in_fp32, upload(positions, self._device)[:, None])
        rotation = torch.stack(halves, dim=-1)[0, :, : kernels.head_dim // 2].flatten(1)
        lane = Lane(rotation, tuple(reading.segment for reading in earlier), causal=True)
        return lay_out([lane], kernels.block_rows, kernels.dtype, kernels.address)

    def _forward(
        self, pack: Pack, x: Tensor, slots: Tensor | None = None, deep: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take `x` through the layers in place. Gives it, and every layer's keys and values."""
        kernels, rows = self._kernels, pack.lanes[0].rows
        # A stride is compiled in, and `expand` would give a lone block another.
        gate = self._open_gate.as_strided((len(pack.table), x.shape[1]), (0, 1))
        keys, values = (x.new_empty(len(self._layers), rows, self._key_width) for _ in range(2))
        for index, stored in enumerate(self._layers):
            layer = stored.fetched(self._device) if self._offloaded else stored
            normed = kernels.rms_norm(x, layer.attention_gain, pack, layer.qkv.fp8)
            qkv = kernels.qkv(normed, layer.qkv, layer.gains, pack)
            _, keys[index], values[index] = kernels.split(qkv[:rows])
            attended = kernels.operand(kernels.attend(qkv, pack, index), layer.out.fp8)
            kernels.accumulate(x, attended, layer.out, gate, pack)
            normed = kernels.rms_norm(x, layer.mlp_gain, pack, layer.gate_up.fp8)
            hidden = kernels.operand(kernels.swiglu(normed, layer.gate_up, pack), layer.down.fp8)
            kernels.accumulate(x, hidden, layer.down, gate, pack)
            if slots is not None and index < len(deep):
                slots += deep[index]
        return x, keys, values


def _positions(start: int, tokens: int, sight: VisionFeatures | None) -> Tensor:
    """[3, tokens]: text advances on all three axes, and a picture's slots spread out from its end."""
    text = torch.arange(start, start + tokens).expand(3, -1)
    if sight is None:
        return text.contiguous()
    sides = (1, sight.size.height // SLOT_PIXELS, sight.size.width // SLOT_PIXELS)
    slots = torch.stack(torch.meshgrid(*map(torch.arange, sides), indexing="ij")).flatten(1)
    return torch.cat([text, slots + start + tokens], dim=1)
