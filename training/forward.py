"""The encoder and the transformer over a padded batch of one fixed shape, as a CUDA graph needs.

It runs on the libraries' own parameters, and a test holds it to the reference pipeline's result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from diffusers import QwenImage21Pipeline
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21TransformerBlock
from torch import Tensor
from torch.nn import functional

Size = tuple[int, int]  # Width and height in pixels.
TOKEN_PIXELS = 16
ENDING = "<|im_end|>\n<|im_start|>assistant\n"


@dataclass(frozen=True)
class Layout:
    """The sizes of an example's target and references. All the examples in a batch share one."""

    target: Size
    references: tuple[Size, ...] = ()

    @property
    def grids(self) -> list[tuple[int, int, int]]:
        """(1, rows, columns) of each picture's tokens, the target's last."""
        return [(1, h // TOKEN_PIXELS, w // TOKEN_PIXELS) for w, h in (*self.references, self.target)]

    @property
    def picture_tokens(self) -> list[int]:
        return [rows * columns for _, rows, columns in self.grids]


def opening(pipeline: QwenImage21Pipeline, layout: Layout) -> list[int]:
    """The ids before the prompt: the system turn, and each reference's slots."""
    slots = " ".join(
        f"<image{number}><|vision_start|>{'<|image_pad|>' * (tokens // 4)}<|vision_end|>"
        for number, tokens in enumerate(layout.picture_tokens[:-1], start=1)
    )
    ids: list[int] = pipeline.processor.tokenizer.encode(pipeline.prompt_template_t2i.split("{}")[0] + slots)
    return ids


def fixed_rows(pipeline: QwenImage21Pipeline, layout: Layout) -> int:
    """The transformer's rows other than the prompt and its ending."""
    words = [
        token for token in opening(pipeline, layout)[pipeline._drop_idx :] if token != pipeline._img_token_id
    ]
    return len(words) + sum(layout.picture_tokens)


class BatchedModel:
    """Predicts velocities for one layout, with prompts (and their ending) right-padded to `prompt_rows`."""

    def __init__(self, pipeline: QwenImage21Pipeline, layout: Layout, prompt_rows: int) -> None:
        self._encoder, self._transformer = pipeline.text_encoder.model, pipeline.transformer
        self._dropped, self._prompt_rows = pipeline._drop_idx, prompt_rows
        self._target_rows = layout.picture_tokens[-1]
        device = self._transformer.device

        ids = torch.tensor(opening(pipeline, layout))
        self._opening = ids.to(device)
        slots = functional.pad(ids == pipeline._img_token_id, (0, prompt_rows))
        self._slots = slots[:, None].to(device)
        positions, _ = self._encoder.get_rope_index(
            input_ids=functional.pad(ids, (0, prompt_rows))[None],
            mm_token_type_ids=slots[None].int(),
            image_grid_thw=torch.tensor(layout.grids),
        )
        self._encoder_rotation = self._encoder.language_model.rotary_emb(
            torch.zeros(1, device=device), positions.to(device)
        )

        # Each slot becomes four rows of latents, and the target's rows follow the prompt.
        slots = slots[self._dropped :]
        repeats = 1 + 3 * slots
        pictured = functional.pad(slots.repeat_interleave(repeats), (0, self._target_rows), value=True)
        words = torch.arange(len(slots)).repeat_interleave(repeats)
        sources = functional.pad(words, (0, self._target_rows))
        sources[pictured] = len(slots) + torch.arange(int(pictured.sum()))
        self._sources = sources.to(device)  # Each row's place in the text's rows followed by the latents'.

        picture, is_target = self._transformer.build_token_metadata(pictured, layout.grids)
        rows = torch.arange(len(pictured))
        visible = (rows[:, None] >= rows) | ((picture[:, None] == picture) & pictured)
        self._rows, self._visible, self._is_target = rows.to(device), visible.to(device), is_target.to(device)
        rope = self._transformer.pos_embed
        self._angles = rope(layout.grids, pictured, torch.device("cpu")).angle().to(device)
        frame_rates = rope.freqs[0][1].angle()
        self._frame_rates = functional.pad(frame_rates, (0, self._angles.shape[1] - len(frame_rates))).to(
            device
        )

    def __call__(self, prompts: Tensor, lengths: Tensor, latents: Tensor, times: Tensor) -> Tensor:
        """`latents` is (batch, tokens, channels), the references' first. Returns the target's velocity."""
        model = self._transformer
        clock = model.time_text_embed(functional.pad(times, (0, 1)), latents)  # The last row is time zero.
        with torch.autocast("cuda", torch.bfloat16, enabled=latents.is_cuda, cache_enabled=False):
            text = model.txt_in(self._encode(prompts))
            x = torch.cat([text, model.img_in(latents)], dim=1).index_select(1, self._sources)
            x = self._blocks(x, model.modulation(clock), lengths)
            velocity: Tensor = model.proj_out(model.norm_out(x[:, -self._target_rows :], clock[:-1]))
        return velocity.float()

    def _encode(self, prompts: Tensor) -> Tensor:
        """Attention is causal, so padding on the right needs no mask."""
        language = self._encoder.language_model
        words = language.embed_tokens(torch.cat([self._opening.expand(len(prompts), -1), prompts], dim=1))
        x: Tensor = torch.where(self._slots, self._encoder.visual.merger.linear_fc2.bias, words)
        for layer in language.layers:
            x = layer(x, position_embeddings=self._encoder_rotation)
        return x[:, self._dropped :]

    def _blocks(self, x: Tensor, modulation: Tensor, lengths: Tensor) -> Tensor:
        batch, rows, _ = x.shape
        padding = (self._prompt_rows - lengths)[:, None]
        real = self._is_target | (self._rows < rows - self._target_rows - padding)
        mask = torch.where(self._visible & real[:, None], 0, -torch.inf).to(x.dtype)[:, None]
        # The target's frame position follows the prompt's true length, not its padded one.
        angles = (self._angles - (padding * self._is_target)[..., None] * self._frame_rates).flatten(0, 1)
        rotation = angles.cos()[:, None], angles.sin()[:, None]
        scale, gate, mlp_scale, mlp_gate = modulation.chunk(4, dim=1)
        scale, gate, mlp_scale, mlp_gate = (
            torch.where(self._is_target[:, None], part[:-1, None], part[-1]).flatten(0, 1)
            for part in (scale, gate.tanh(), mlp_scale, mlp_gate.tanh())
        )
        before, after = _fused() if x.is_cuda else (_before_attention, _after_attention)
        x = x.flatten(0, 1)
        for block in self._transformer.transformer_blocks:
            query, key, value = (
                part.unflatten(0, (batch, rows)).transpose(1, 2)
                for part in before(block, x, scale, *rotation)
            )
            attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
            x = after(block, x, attended.transpose(1, 2).reshape(x.shape), gate, mlp_scale, mlp_gate)
        return x.view(batch, rows, -1)


@cache
def _fused() -> tuple[Callable[..., tuple[Tensor, ...]], Callable[..., Tensor]]:
    """Every layout's batch has the same number of rows, so these compile once."""
    return torch.compile(_before_attention, dynamic=False), torch.compile(_after_attention, dynamic=False)


def _before_attention(
    block: QwenImage21TransformerBlock, x: Tensor, scale: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    attention = block.attn
    weight = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
    projected = functional.linear(block.img_norm1(x) * (1 + scale.float()), weight)
    query, key, value = projected.unflatten(1, (3, attention.heads, -1)).unbind(1)
    query, key = _rotated(query, attention.norm_q, cos, sin), _rotated(key, attention.norm_k, cos, sin)
    return query, key, value.contiguous()


def _rotated(x: Tensor, norm: RMSNorm, cos: Tensor, sin: Tensor) -> Tensor:
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    real, imaginary = normed.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    return turned.flatten(-2).to(x.dtype)


def _after_attention(
    block: QwenImage21TransformerBlock,
    x: Tensor,
    attended: Tensor,
    gate: Tensor,
    mlp_scale: Tensor,
    mlp_gate: Tensor,
) -> Tensor:
    x = x + gate * block.attn.to_out[0](attended)
    update: Tensor = block.img_mlp(block.img_norm2(x) * (1 + mlp_scale.float()))
    return x + mlp_gate * update
