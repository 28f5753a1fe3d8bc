"""The first stage. The talker chooses each frame's first code, and its predictor then chooses the others."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.device.arena import lodged
from inkmill.pipeline.device.timeline import upload
from inkmill.pipeline.families.qwen3_tts.config import TalkerConfig
from inkmill.pipeline.kernels.decode.plain import DecodeKernels, Linear
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.networks.audio.codebooks import Codebooks, take_linear
from inkmill.pipeline.networks.language.cached import CachedDecoder
from inkmill.pipeline.weights.stored import Weights

NO_CODE = -1
_CONTROL_CODES = 1024  # the end of the talker's vocabulary, of which it may only ever say the end code


class Sampling(NamedTuple):
    """How one sequence's codes are chosen in one frame. On the device, each field is a column of a batch."""

    temperature: float
    top_k: float
    predictor_temperature: float
    predictor_top_k: float
    repetition_penalty: float
    end_bias: float = 0.0  # added to the end code's logit


class Talker:
    """The networks that turn a text, and the frames spoken so far, into the next frame's codes."""

    def __init__(self, config: TalkerConfig, weights: Weights, kernels: DecodeKernels) -> None:
        self._config = config
        self._kernels = kernels
        width = config.hidden_size
        text_width = config.text_hidden_size
        positions = config.max_position_embeddings
        self.stack = CachedDecoder(config, weights, "talker.model", kernels, window=positions, ring=positions)
        self._head = self.stack.head(
            weights.take("talker.codec_head.weight", config.vocab_size, width), fp32=True
        )
        self._words = lodged(
            weights.take("talker.model.text_embedding.weight", config.text_vocab_size, text_width)
        )
        first = take_linear(weights, "talker.text_projection.linear_fc1", text_width, text_width)
        second = take_linear(weights, "talker.text_projection.linear_fc2", text_width, width)
        self._text_layers = (replace(first, activation="silu"), second)
        self.device = self._words.device
        self.dtype = self._words.dtype

        at = "talker.code_predictor"
        predictor = config.code_predictor_config
        groups = config.num_code_groups
        tables = [weights.take("talker.model.codec_embedding.weight", config.vocab_size, width)]
        self._predictor = CachedDecoder(
            predictor, weights, f"{at}.model", kernels, window=groups, ring=groups
        )
        self._predictor_heads = []
        for group in range(groups - 1):
            tables.append(
                weights.take(f"{at}.model.codec_embedding.{group}.weight", predictor.vocab_size, width)
            )
            head = weights.take(f"{at}.lm_head.{group}.weight", predictor.vocab_size, predictor.hidden_size)
            self._predictor_heads.append(self._predictor.head(head, fp32=True))
        self.codebooks = Codebooks(tables)
        self._first_codes = functional.pad(tables[0], (0, 0, 0, 1))  # The added row is that of NO_CODE.
        narrow = Linear(torch.eye(width, dtype=self.dtype, device=self.device))
        if predictor.hidden_size != width:
            narrow = take_linear(weights, f"{at}.small_to_mtp_projection", width, predictor.hidden_size)
        self._to_predictor = self.stack.head(narrow.weight, narrow.bias)
        self._predictor_tables = [
            functional.linear(table, narrow.weight, narrow.bias) for table in tables[:-1]
        ]
        # The predictor forgets everything between frames, so all sequences share these.
        caches = [self._predictor.new_cache(groups) for _ in range(kernels.largest_batch)]
        self._scratch = Places.of(caches, [0] * len(caches))

        self._barred = torch.zeros(config.vocab_size, device=self.device)
        self._barred[-_CONTROL_CODES:] = -torch.inf
        self._barred[config.codec_eos_token_id] = 0

    def embed(self, ids: Tensor) -> Tensor:
        """From [sequences, rows, 2] on the host, a token and a code, to the sums of their vectors."""
        tokens, codes = upload(ids, self.device).unbind(dim=-1)
        x = self._words[tokens]
        for layer in self._text_layers:
            x = self._kernels.linear(x, layer)
        return x + self._first_codes[codes]

    def next_codes(self, x: Tensor, places: Places, said: Tensor, dials: Tensor) -> tuple[Tensor, Tensor]:
        """One frame's codes for each sequence, and a number that is finite unless the model has failed.

        `x` is [sequences, 1, width], and `said` marks the first codes so far. A row of `dials` holds a
        `Sampling`, and then a uniform random number for each code.
        """
        kernels = self._kernels
        columns = dials.unbind(dim=1)
        temperature, top_k, predictor_temperature, predictor_top_k, penalty, end_bias, *uniforms = columns
        hidden = self.stack(x, places)
        logits = kernels.linear(hidden, self._head)[:, 0]
        penalized = torch.where(logits < 0, logits * penalty[:, None], logits / penalty[:, None])
        scores = torch.where(said > 0, penalized, logits) + self._barred
        scores[:, self._config.codec_eos_token_id].add_(end_bias)
        codes = [kernels.sample(scores, temperature, top_k, uniforms[0])]

        sequences = len(x)
        scratch = Places(self._scratch.caches[:sequences], [0] * sequences, self._scratch.table)
        for group, head in enumerate(self._predictor_heads):
            latest = functional.embedding(codes[-1][:, None], self._predictor_tables[group])
            if group == 0:
                both = torch.cat([kernels.linear(hidden, self._to_predictor), latest], dim=1)
                predicted = self._predictor(both, scratch)[:, 1:]
            else:
                predicted = self._predictor(latest, scratch, offset=group + 1)
            logits = kernels.linear(predicted, head)[:, 0]
            codes.append(kernels.sample(logits, predictor_temperature, predictor_top_k, uniforms[group + 1]))
        # Everything flows into the last logits, through norms that spread a NaN over the whole row.
        return torch.stack(codes, dim=1), logits[:, :1]
