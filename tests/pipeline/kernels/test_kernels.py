"""Each fast kernel against its plain twin: on the GPU where there is one, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from inkmill.pipeline.kernels.fused import FusedKernels
from inkmill.pipeline.kernels.operands import Adapter, Operand, Update
from inkmill.pipeline.kernels.pack import BLOCK_ROWS, Lane, Plane, Segment, lay_out
from inkmill.pipeline.kernels.plain import PlainKernels

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
HEAD, WIDTH = (128, 1536) if GPU else (16, 48)
TOLERANCE = 6e-3 if GPU else 1e-5
# Rows, prefix segments, causal. On a GPU there are more tiles than processors, and a short last band.
LANES = [(300, (7, 140), False), (20, (), True), (280, (128,), True)] + [(4100, (33, 1024), False)] * GPU
FP8 = [False, pytest.param(True, marks=pytest.mark.skipif(not GPU, reason="the interpreter misrounds fp8"))]


def kernel_sets():
    sets = ["fused", "fused, small shared memory", "fused, unpacked"] if GPU else ["fused"]
    return [*sets, "hopper"] if GPU and torch.cuda.get_device_capability() == (9, 0) else sets


@pytest.fixture(params=kernel_sets())
def fast(request):
    torch.manual_seed(0)
    if request.param == "hopper":
        from inkmill.pipeline.kernels.hopper import HopperKernels

        return HopperKernels(DTYPE, HEAD, 1e-6)
    # The interpreter is slow over each row of padding, and only attention needs large blocks.
    small = not GPU and "attention" not in request.node.name
    kernels = FusedKernels(DTYPE, HEAD, 1e-6, block_rows=32 if small else BLOCK_ROWS)
    if "small" in request.param:
        kernels.tile, kernels.stages = 64, 2
    kernels.packed = "unpacked" not in request.param
    return kernels


plain = PlainKernels(DTYPE, HEAD, 1e-6)


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def make_pack(kernels, lanes=LANES):
    def lane(rows, prefix, causal):
        angles = random(rows, HEAD // 2, dtype=torch.float32) * 3
        rotation = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
        segments = (Segment(Plane(random(3, n, WIDTH)), Plane(random(3, n, WIDTH))) for n in prefix)
        return Lane(rotation, tuple(segments), causal)

    return lay_out([lane(*spec) for spec in lanes], kernels.block_rows, DTYPE, kernels.address)


def per_block(pack):
    return pack.per_block([random(5, WIDTH, dtype=torch.float32) for _ in pack.lanes])[:, 1]


def assert_close(got, wanted, spans=(slice(None),), tolerance=TOLERANCE):
    for span in spans:
        error = (got[span].float() - wanted[span].float()).norm(dim=-1) / wanted[span].float().norm(dim=-1)
        assert error.mean() < tolerance
        assert error.max() < 4 * tolerance


def restored(operand):
    return operand.data.float() * (1 if operand.scale is None else operand.scale[:, None])


def operands(fast, pack, columns, fp8, inner=WIDTH):
    weight = random(columns, inner) / inner**0.5
    return plain.operand(random(pack.rows, inner), fp8), fast.matrix(weight, fp8), fast.operand(weight, fp8)


@pytest.mark.parametrize("fp8", FP8)
def test_modulate_matches_its_twin(fast, fp8):
    pack = make_pack(fast, LANES[:2])
    x, scale = random(pack.rows, WIDTH) + 1, per_block(pack)
    wanted = plain.modulate(x, scale, pack, fp8=False).data
    assert_close(restored(fast.modulate(x, scale, pack, fp8)), wanted, pack.spans, 0.04 if fp8 else TOLERANCE)


@pytest.mark.parametrize("fp8", FP8)
def test_qkv_matches_its_twin(fast, fp8):
    pack = make_pack(fast, LANES if GPU else LANES[1:2])
    x, ours, theirs = operands(fast, pack, 3 * WIDTH, fp8)
    gains = random(2, HEAD, dtype=torch.float32)
    assert_close(fast.qkv(x, ours, gains, pack), plain.qkv(x, theirs, gains, pack), pack.spans)


@pytest.mark.parametrize("fp8", FP8)
def test_swiglu_matches_its_twin(fast, fp8):
    pack = make_pack(fast, LANES if GPU else LANES[1:2])
    x, ours, theirs = operands(fast, pack, 6 * WIDTH, fp8)
    assert_close(fast.swiglu(x, ours, pack), plain.swiglu(x, theirs, pack), pack.spans)


@pytest.mark.parametrize("fp8", FP8)
def test_accumulate_matches_its_twin(fast, fp8):
    pack = make_pack(fast)
    x, ours, theirs = operands(fast, pack, WIDTH, fp8, inner=3 * WIDTH)
    got, gate = random(pack.rows, WIDTH), per_block(pack)
    wanted = got.clone()
    fast.accumulate(got, x, ours, gate, pack)
    plain.accumulate(wanted, x, theirs, gate, pack)
    assert_close(got, wanted, pack.spans)


@pytest.mark.parametrize("sharpness", [1, 12])
def test_attention_matches_its_twin(fast, sharpness):
    pack = make_pack(fast)
    qkv = random(pack.rows, 3 * WIDTH)
    qkv[:, :WIDTH] *= sharpness
    assert_close(fast.attend(qkv, pack, 2), plain.attend(qkv, pack, 2), pack.spans)


@pytest.mark.parametrize("fp8", FP8)
def test_the_encoders_kernels_match_their_twins(fp8):
    torch.manual_seed(0)
    fast, twin = FusedKernels(DTYPE, HEAD, 1e-6, 2, block_rows=128), PlainKernels(DTYPE, HEAD, 1e-6, 2)
    pack = make_pack(fast, [(150, (7, 130), True), (1, (9,), True)] if GPU else [(70, (7, 130), True)])
    x, gain = random(pack.rows, WIDTH) + 1, random(WIDTH, dtype=torch.float32)
    normed, wanted = fast.rms_norm(x, gain, pack, fp8), twin.rms_norm(x, gain, pack, fp8=False)
    assert_close(restored(normed), wanted.data, pack.spans, 0.04 if fp8 else TOLERANCE)
    x, ours, theirs = operands(fast, pack, 4 * WIDTH, fp8)
    gains = random(2, HEAD, dtype=torch.float32)
    qkv = fast.qkv(x, ours, gains, pack)
    assert_close(qkv, twin.qkv(x, theirs, gains, pack), pack.spans)
    assert_close(fast.attend(qkv, pack, 1), twin.attend(qkv, pack, 1), pack.spans)


@pytest.mark.parametrize("fp8", FP8)
def test_an_adapter_changes_its_own_lane_and_no_bit_of_another(fast, fp8):
    lanes = LANES[:3] if GPU else LANES[1:2] * 2
    base, outputs = make_pack(fast, lanes), {}
    x, *matrices = operands(fast, base, 2 * WIDTH, fp8)
    down, up = fast.operand(random(128, WIDTH) / WIDTH**0.5, fp8), random(2 * WIDTH, 128) / 11
    for kernels, matrix in zip((fast, plain), matrices, strict=True):
        adapter = Adapter(b"", {"": Update(down, kernels.matrix(up, fp8=False).data)})
        adapted = [
            replace(lane, adapter=adapter if index == 1 else None) for index, lane in enumerate(base.lanes)
        ]
        outputs[kernels] = kernels.swiglu(x, matrix, replace(base, lanes=adapted))
    assert_close(outputs[fast], outputs[plain], base.spans, 1.5 * TOLERANCE)  # the twin rounds one sum more
    without = fast.swiglu(x, matrices[0], base)
    assert [torch.equal(outputs[fast][span], without[span]) for span in base.spans] == [True, False, True][
        : len(lanes)
    ]


def test_attention_never_reads_another_lane(fast):
    pack = make_pack(fast, LANES[:2])
    qkv = random(pack.rows, 3 * WIDTH)
    clean = fast.attend(qkv, pack, 0)
    qkv[pack.spans[1].start :] = torch.nan
    assert torch.equal(fast.attend(qkv, pack, 0)[pack.spans[0]], clean[pack.spans[0]])


@pytest.mark.skipif(not GPU, reason="the interpreter misrounds fp8")
def test_fp8_rows_come_back_as_their_twins_do(fast):
    x = random(70, HEAD) * torch.logspace(-3, 3, 70, device=DEVICE, dtype=DTYPE)[:, None]
    out = torch.empty_like(x)
    fast.expand(*fast.operand(x, fp8=True)[:2], out)
    assert_close(out, restored(plain.operand(x, fp8=True)), tolerance=0.01)
    assert_close(out, x, tolerance=0.04)


@pytest.mark.parametrize("channels", [6, 144])
def test_the_vaes_kernels_match_their_twins(fast, channels):
    x, skip, phases = random(5, 38, channels), random(5, 38, channels), random(6, 39, 4 * channels)
    bias, gain = random(2, channels, dtype=torch.float32)
    sources = torch.randint(channels, (2, 2, channels), device=DEVICE, dtype=torch.int32)
    for name, *arguments in [
        ("pixel_norm", x, None, gain),
        ("pixel_norm", x, bias, gain),
        ("pixel_sum", x, bias, skip),
        ("interleave", phases, bias, skip, sources),
    ]:
        assert_close(getattr(fast, name)(*arguments), getattr(plain, name)(*arguments))


def test_products_that_round_by_row_count_are_run_apart():
    class Fickle(FusedKernels):
        def product(self, x, matrix, rows=slice(None)):
            return super().product(x, matrix, rows) * (1 + len(x.data[rows]) / 1024)

    kernels, matrix = Fickle(DTYPE, HEAD, 1e-6), Operand(random(2 * WIDTH, WIDTH))
    kernels.check_products([matrix], 512)
    pair, alone = make_pack(kernels, LANES[1:2] * 2), make_pack(kernels, LANES[1:2])
    x = random(pair.rows, WIDTH)
    together = kernels.swiglu(Operand(x), matrix, pair)
    assert torch.equal(together[:256], kernels.swiglu(Operand(x[:256]), matrix, alone))
    assert kernels.replays(alone)
    assert not kernels.replays(pair)
