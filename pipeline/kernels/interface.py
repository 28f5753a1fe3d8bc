"""What a set of kernels can do. `plain` is the definition of each operation, in a few lines of PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from inkmill.pipeline.kernels.experts import Experts
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.operands import FullUpdate, Operand, Streams, Update
from inkmill.pipeline.kernels.pack import KvTensor, Lane, Pack, Places, lay_out


class Kernels(ABC):
    """The operations of one network. In every set, a lane's bits never depend on the other lanes."""

    name: str
    block_rows: int
    experts: Experts

    def __init__(
        self, dtype: torch.dtype, head_dim: int, eps: float, shared_heads: int = 1, late_gains: bool = False
    ) -> None:
        """`shared_heads` is how many heads of queries read each head of keys and values.

        With `late_gains`, the gains of the queries' and keys' norm come after their rotation.
        """
        self.dtype = dtype
        self.head_dim = head_dim
        self.eps = eps
        self.shared_heads = shared_heads
        self.late_gains = late_gains

    def pack(self, lanes: Sequence[Lane]) -> Pack:
        return lay_out(lanes, self.block_rows, self.dtype, self.address)

    def address(self, kv: KvTensor) -> int:
        """The number by which the attention kernel finds these keys or values."""
        return kv.data.data_ptr()

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        """Views of the queries, the keys and the values."""
        width = qkv.shape[1] // (self.shared_heads + 2)
        return qkv.tensor_split([self.shared_heads * width, -width], dim=1)

    def arrange(self, weights: Tensor) -> Tensor:
        """Put a matrix's rows in the order that `qkv`, `swiglu`, `gelu` and `accumulate` read."""
        return weights

    def attend_cached(self, qkv: Tensor, places: Places, layer: int) -> Tensor:
        """Append each row's key and value to a cache of its own, and attend over all that is there."""
        attended = []
        for row, cache, length in zip(qkv, places.caches, places.positions, strict=True):
            query, key, value = (side.view(-1, 1, self.head_dim) for side in self.split(row[None]))
            cache[length, layer] = torch.stack([key[:, 0], value[:, 0]])
            keys, values = cache[: length + 1, layer].permute(1, 2, 0, 3)
            attended.append(functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True))
        return torch.stack(attended).flatten(1)

    def adapt(
        self, y: Tensor, x: Operand, update: Update | FullUpdate | None, rows: slice = slice(None)
    ) -> Tensor:
        """Add an adapter's part to `y`, the product of these rows, in place."""
        if update is None:
            return y
        if isinstance(update, FullUpdate):
            return y.addmm_(x.unrounded(rows, self.dtype), update.matrix().T)
        return y.addmm_(self.product(x, update.down, rows), update.up.T)

    @abstractmethod
    def replays(self, pack: Pack) -> bool:
        """Whether a pass reads nothing of this pack but its tensors, so that a graph can stand in for it."""

    @abstractmethod
    def check_products(self, matrices: Sequence[Operand], most_rows: int) -> None:
        """Make sure that a row's bits do not depend on how many rows share its product."""

    @abstractmethod
    def operand(self, x: Tensor, form: Format) -> Operand:
        """The rows of `x`, in a number format."""

    @abstractmethod
    def expand(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        """Undo `operand`, for [rows, head_dim] in fp8."""

    @abstractmethod
    def product(self, x: Operand, matrix: Operand, rows: slice = slice(None)) -> Tensor:
        """Some rows of `x` times a matrix that has not been arranged, plus its bias."""

    @abstractmethod
    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        """Layer norm of one image's rows, times `scale` and plus `shift`, which are [width] each."""

    @abstractmethod
    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor | None, pack: Pack, form: Format) -> Operand:
        """Layer norm, times each block's `scale` and plus its `shift`, which are [blocks, width] each."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, pack: Pack, form: Format) -> Operand: ...

    @abstractmethod
    def qkv(self, x: Operand, matrices: Streams, gains: Tensor | None, pack: Pack) -> Tensor:
        """Rotated queries and keys, and values, side by side.

        With `gains`, which are [streams, 2, head_dim], the queries and keys are RMS-normed first.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, pack: Pack, layer: int) -> Tensor: ...

    @abstractmethod
    def swiglu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        """A matrix has the gate's rows first."""

    @abstractmethod
    def gelu(self, x: Operand, matrices: Streams, pack: Pack) -> Tensor:
        """A product, and then GELU in its tanh form."""

    @abstractmethod
    def accumulate(self, total: Tensor, x: Operand, matrices: Streams, gate: Tensor, pack: Pack) -> None:
        """Add a product, times each block's `gate`, to `total` in place."""

    @abstractmethod
    def pixel_norm(self, x: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
        """The VAE's norm and SiLU over [height, width, channels], after the last convolution's bias."""

    @abstractmethod
    def pixel_sum(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor: ...

    @abstractmethod
    def pixel_moments(self, x: Tensor) -> Tensor:
        """Each channel's mean and mean square over [height, width, channels], as [2, channels] in fp64."""

    @abstractmethod
    def pixel_silu(self, x: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
        """Scale and shift each channel, and then apply SiLU."""

    @abstractmethod
    def interleave(self, phases: Tensor, bias: Tensor, skip: Tensor | None, sources: Tensor | None) -> Tensor:
        """Double an image. Pixel (2y + i, 2x + j) is phase (i, j) at (y + i, x + j), plus channels of `skip`.

        `phases` is [height + 1, width + 1, 4 * channels], and `sources` [2, 2, channels] picks from `skip`.
        """
