"""The experts' kernels against their plain twins: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.experts import Bank, Router
from inkmill.pipeline.kernels.experts_check import ExpertShape, check_experts
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.operands import Operand
from inkmill.pipeline.kernels.pack import Lane
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.triton.experts import FusedExperts
from inkmill.pipeline.kernels.triton.kernels import FusedKernels

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
HEAD = 128 if GPU else 16
SHAPE = ExpertShape(512, 256, 256, 6, 2, 1) if GPU else ExpertShape(32, 32, 16, 5, 2, 1)
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture(params=["fused", "hopper"][: 1 + HOPPER])
def fast(request):
    if request.param == "fused":
        return FusedKernels(DTYPE, HEAD, 1e-5, 2, late_gains=True, block_rows=128)
    from inkmill.pipeline.kernels.hopper.kernels import HopperKernels

    return HopperKernels(DTYPE, HEAD, 1e-5, 2, late_gains=True)


@pytest.mark.parametrize("form", [Format.FULL, Format.INT8])
def test_each_operation_agrees_with_its_twin_for_many_rows_and_for_a_few(fast, form):
    errors = check_experts(fast, DEVICE, SHAPE, form)
    assert {"the experts' swiglu", "attention for a few rows", "the routing"} <= errors.keys()
    assert max(error for name, error in errors.items() if "norm" not in name) < (0.01 if GPU else 1e-5)


def test_a_kernel_that_forgets_the_shares_is_refused(fast, monkeypatch):
    monkeypatch.setattr(FusedExperts, "combine", lambda *_: None)
    with pytest.raises(SetupError, match="the sum of the parts"):
        check_experts(fast, DEVICE, SHAPE, Format.FULL)


def test_a_rows_bits_depend_on_neither_the_other_lanes_nor_the_banks(fast):
    torch.manual_seed(0)
    width, hidden, _, routed, top_k, shared = SHAPE
    router = Router.of(torch.randn(routed, width, device=DEVICE), DTYPE, top_k, shared)
    matrices = torch.randn(routed + shared, 2 * hidden, width, device=DEVICE).to(DTYPE)
    own, other = torch.randn(2, 100, width, device=DEVICE).to(DTYPE)
    if not GPU:  # The interpreter's products round by a row's place in its tile, unless their sums are exact.
        own, other, matrices = own.round(), other.round(), matrices.round()

    def parts(lanes, cut):
        pack = fast.pack([Lane(torch.zeros(len(rows), HEAD, device=DEVICE)) for rows in lanes])
        x = own.new_zeros(pack.rows, width)
        for span, rows in zip(pack.spans, lanes, strict=True):
            x[span] = rows
        routing = fast.experts.route(fast.experts.logits(x, router, pack), router, pack)
        out = x.new_zeros(routing.experts.numel(), hidden)
        banks = [Bank(0, Operand(matrices[:cut])), Bank(cut, Operand(matrices[cut:]))]
        fast.experts.swiglu(Operand(x), banks, routing, out)
        return out.view(pack.rows, -1)[pack.spans[-1]]

    alone = parts([own], 1)
    assert alone.view(-1, hidden).any(dim=1).all()
    assert torch.equal(parts([other, own], 4), alone)


def test_a_group_norms_kernels_agree_with_their_twins(fast):
    plain = PlainKernels(DTYPE, HEAD, 1e-5)
    x = (3 + torch.randn(9, 37, 96, device=DEVICE)).to(DTYPE)
    torch.testing.assert_close(fast.pixel_moments(x), plain.pixel_moments(x), rtol=1e-5, atol=1e-5)
    scale, shift = torch.randn(2, 96, device=DEVICE)
    got, wanted = torch.empty(2, *x.shape, device=DEVICE, dtype=DTYPE)
    fast.pixel_silu(x, scale, shift, got)
    plain.pixel_silu(x, scale, shift, wanted)
    torch.testing.assert_close(got, wanted)
