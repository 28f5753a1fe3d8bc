"""Each fast kernel against its plain twin: on the GPU where there is one, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.kernels.formats import Format, rotation_group
from inkmill.pipeline.kernels.operands import Adapter, Operand, Update
from inkmill.pipeline.kernels.pack import BLOCK_ROWS, KvTensor, Lane, Segment, lay_out
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.kernels.self_check import BlockShape, check_kernels
from inkmill.pipeline.kernels.triton.kernels import FusedKernels
from inkmill.pipeline.weights.rotation import rotate

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
HEAD, WIDTH = (128, 1536) if GPU else (16, 48)
TOLERANCE = 6e-3 if GPU else 1e-5
# Rows, prefix segments, causal. On a GPU there are more tiles than processors, and a short last band.
LANES = [(300, (7, 140), False), (20, (), True), (280, (128,), True)] + [(4100, (33, 1024), False)] * GPU
NEEDS_GPU = pytest.mark.skipif(not GPU, reason="the interpreter misrounds fp8")
FORMATS = [Format.FULL, Format.INT8, pytest.param(Format.FP8, marks=NEEDS_GPU)]
# Where int8 only repeats what another test shows of it, the slow interpreter is spared.
GPU_FORMATS = FORMATS if GPU else FORMATS[:1]
ROUNDING = {Format.FULL: TOLERANCE, Format.INT8: 0.015, Format.FP8: 0.04}


def kernel_sets():
    sets = ["fused", "fused, small shared memory", "fused, unpacked"] if GPU else ["fused"]
    return [*sets, "hopper"] if GPU and torch.cuda.get_device_capability() == (9, 0) else sets


@pytest.fixture(params=kernel_sets())
def fast(request):
    torch.manual_seed(0)
    if request.param == "hopper":
        from inkmill.pipeline.kernels.hopper.kernels import HopperKernels

        return HopperKernels(DTYPE, HEAD, 1e-6)
    # The interpreter is slow over each row of padding, and only attention needs large blocks.
    small = not GPU and "atten" not in request.node.name
    kernels = FusedKernels(DTYPE, HEAD, 1e-6, block_rows=32 if small else BLOCK_ROWS)
    if "small" in request.param:
        del kernels.attention.tilings[:-1]
    kernels.packed = "unpacked" not in request.param
    return kernels


plain = PlainKernels(DTYPE, HEAD, 1e-6)


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def make_pack(kernels, lanes=LANES):
    def lane(rows, prefix, causal):
        angles = random(rows, HEAD // 2, dtype=torch.float32) * 3
        rotation = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1)
        segments = (Segment(KvTensor(random(3, n, WIDTH)), KvTensor(random(3, n, WIDTH))) for n in prefix)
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
    values = operand.data.float() * (1 if operand.scale is None else operand.scale[:, None])
    return rotate(values, rotation_group(values.shape[1])) if operand.format is Format.INT8 else values


def operands(fast, pack, columns, form, inner=WIDTH, streams=1):
    """Activations, and each stream's weights as the fast kernels and as the plain ones read them."""
    theirs = [fast.operand(random(columns, inner) / inner**0.5, form) for _ in range(streams)]
    if streams > 1:
        theirs = [each._replace(bias=random(columns), name=str(index)) for index, each in enumerate(theirs)]
    ours = [matrix._replace(data=fast.arrange(matrix.data)) for matrix in theirs]
    return plain.operand(random(pack.rows, inner), form), ours, theirs


def two_stream_pack(kernels, adapters=(None, None)):
    """An edit and a picture from text, with the texts last."""
    rows = (4100, 700, 300, 140, 33) if GPU else (35, 9, 20, 12, 5)
    base = make_pack(kernels, [(count, (), False) for count in rows])
    places = zip(base.lanes, (0, 0, 1, 0, 1), (0, 0, 0, 1, 1), strict=True)
    return kernels.pack(
        [replace(lane, group=group, stream=stream, adapter=adapters[group]) for lane, group, stream in places]
    )


@pytest.mark.parametrize("form", FORMATS)
def test_modulate_matches_its_twin(fast, form):
    pack = make_pack(fast, LANES[:2] if GPU else LANES[1:2] * 2)
    x, scale = random(pack.rows, WIDTH) + 1, per_block(pack)
    for shift in (None, per_block(pack)):
        wanted = plain.modulate(x, scale, shift, pack, Format.FULL).data
        assert_close(restored(fast.modulate(x, scale, shift, pack, form)), wanted, pack.spans, ROUNDING[form])
    assert_close(fast.layer_norm(x[:9], scale[0], shift[0]), plain.layer_norm(x[:9], scale[0], shift[0]))


@pytest.mark.parametrize("width", [WIDTH, 768, 12288 if GPU else 192])
def test_int8_rows_are_rotated_as_their_twins_are_and_so_outlast_large_channels(fast, width):
    x = random(9, width)
    x[:, 5] *= 100
    got, wanted = fast.operand(x, Format.INT8), plain.operand(x, Format.INT8)
    assert (got.data.int() - wanted.data.int()).abs().max() <= 1
    assert_close(restored(got), x, tolerance=0.025)
    step = x.float().abs().amax(dim=1, keepdim=True) / 127
    unrotated = (x.float() / step).round() * step
    assert (restored(got) - x).norm() < 0.5 * (unrotated - x).norm()


def test_int8_does_not_turn_a_nan_into_numbers(fast):
    x = random(2, WIDTH)
    x[0, 3] = torch.nan
    assert fast.operand(x, Format.INT8).scale.isnan().tolist() == [True, False]


@pytest.mark.parametrize("form", GPU_FORMATS)
@pytest.mark.parametrize("adapted", [False, True] if GPU else [True])
def test_each_stream_has_its_own_weights_biases_and_adapter(fast, form, adapted):
    def pack_for(kernels, columns):
        torch.manual_seed(1)
        updates = {
            str(stream): Update(
                fast.operand(random(rank, WIDTH) / WIDTH**0.5, form),
                kernels.arrange(random(columns, rank) / 9),
            )
            for stream, rank in enumerate((64, 128))
        }
        return two_stream_pack(fast, (Adapter(b"", updates) if adapted else None, None))

    ours_pack, their_pack = pack_for(fast, 3 * WIDTH), pack_for(plain, 3 * WIDTH)
    spans, tolerance = ours_pack.spans, 1.5 * TOLERANCE  # The twin rounds one sum more.
    x, ours, theirs = operands(fast, ours_pack, 3 * WIDTH, form, streams=2)
    gains = random(2, 2, HEAD, dtype=torch.float32)
    assert_close(
        fast.qkv(x, ours, gains, ours_pack), plain.qkv(x, theirs, gains, their_pack), spans, tolerance
    )
    assert_close(fast.gelu(x, ours, ours_pack), plain.gelu(x, theirs, their_pack), spans, tolerance)


def test_a_lane_attends_to_its_own_group_and_to_no_other_row(fast):
    pack = two_stream_pack(fast)
    qkv = random(pack.rows, 3 * WIDTH)
    got = fast.attend(qkv, pack, 0)
    assert_close(got, plain.attend(qkv, pack, 0), pack.spans)
    for index in (2, 4):
        qkv[pack.padded_spans[index]] = torch.nan
    again = fast.attend(qkv, pack, 0)
    assert all(torch.equal(again[pack.spans[index]], got[pack.spans[index]]) for index in (0, 1, 3))


@pytest.mark.parametrize("shape", [BlockShape(WIDTH, WIDTH, True), BlockShape(WIDTH, WIDTH, False, 2, True)])
def test_the_check_at_start_passes_sound_kernels_and_names_a_wrong_one(shape, monkeypatch):
    kernels = FusedKernels(DTYPE, HEAD, 1e-6, block_rows=128)
    if not GPU:  # Every other test proves the interpreted kernels, and they are slow.
        for name in ("modulate", "qkv", "swiglu", "gelu", "accumulate"):
            monkeypatch.setattr(kernels, name, getattr(plain, name))
    errors = check_kernels(kernels, torch.device(DEVICE), shape, [Format.FULL])
    assert len(errors) == 9
    monkeypatch.setattr(kernels, "attend", lambda qkv, *_: qkv[:, -WIDTH:])
    with pytest.raises(SetupError, match=r"differ from their plain twins: attention by \d+"):
        check_kernels(kernels, torch.device(DEVICE), shape, [])


@pytest.mark.parametrize("form", FORMATS)
def test_qkv_matches_its_twin(fast, form):
    pack = make_pack(fast, LANES if GPU else LANES[1:2])
    x, ours, theirs = operands(fast, pack, 3 * WIDTH, form)
    gains = random(1, 2, HEAD, dtype=torch.float32)
    assert_close(fast.qkv(x, ours, gains, pack), plain.qkv(x, theirs, gains, pack), pack.spans)


@pytest.mark.parametrize("form", FORMATS)
def test_swiglu_matches_its_twin(fast, form):
    pack = make_pack(fast, LANES if GPU else LANES[1:2])
    x, ours, theirs = operands(fast, pack, 6 * WIDTH, form)
    assert_close(fast.swiglu(x, ours, pack), plain.swiglu(x, theirs, pack), pack.spans)


@pytest.mark.parametrize("form", GPU_FORMATS)
def test_accumulate_matches_its_twin(fast, form):
    pack = make_pack(fast)
    x, ours, theirs = operands(fast, pack, WIDTH, form, inner=3 * WIDTH)
    got, gate = random(pack.rows, WIDTH), per_block(pack)
    wanted = got.clone()
    fast.accumulate(got, x, ours, gate, pack)
    plain.accumulate(wanted, x, theirs, gate, pack)
    assert_close(got, wanted, pack.spans)


@pytest.mark.parametrize("sharpness", [1, 12, 200])
def test_attention_matches_its_twin(fast, sharpness):
    """At 200, a later score stands so far above the earlier ones that its weight first overflows."""
    pack = make_pack(fast)
    qkv = random(pack.rows, 3 * WIDTH)
    qkv[:, :WIDTH] *= sharpness
    assert_close(fast.attend(qkv, pack, 2), plain.attend(qkv, pack, 2), pack.spans)


@pytest.mark.parametrize("form", GPU_FORMATS)
def test_the_encoders_kernels_match_their_twins(form):
    torch.manual_seed(0)
    fast, twin = FusedKernels(DTYPE, HEAD, 1e-6, 2, block_rows=128), PlainKernels(DTYPE, HEAD, 1e-6, 2)
    pack = make_pack(fast, [(150, (7, 130), True), (1, (9,), True)] if GPU else [(70, (7, 130), True)])
    x, gain = random(pack.rows, WIDTH) + 1, random(WIDTH, dtype=torch.float32)
    normed, wanted = fast.rms_norm(x, gain, pack, form), twin.rms_norm(x, gain, pack, Format.FULL)
    assert_close(restored(normed), wanted.data, pack.spans, ROUNDING[form])
    x, ours, theirs = operands(fast, pack, 4 * WIDTH, form)
    gains = random(1, 2, HEAD, dtype=torch.float32)
    qkv = fast.qkv(x, ours, gains, pack)
    assert_close(qkv, twin.qkv(x, theirs, gains, pack), pack.spans)
    assert_close(fast.qkv(x, ours, None, pack), twin.qkv(x, theirs, None, pack), pack.spans)
    assert_close(fast.attend(qkv, pack, 1), twin.attend(qkv, pack, 1), pack.spans)


@pytest.mark.parametrize("form", FORMATS)
def test_an_adapter_changes_its_own_lane_and_no_bit_of_another(fast, form):
    lanes = LANES[:3] if GPU else LANES[1:2] * 2
    base, outputs = make_pack(fast, lanes), {}
    x, *matrices = operands(fast, base, 2 * WIDTH, form)
    down, up = fast.operand(random(128, WIDTH) / WIDTH**0.5, form), random(2 * WIDTH, 128) / 11
    for kernels, matrix in zip((fast, plain), matrices, strict=True):
        adapter = Adapter(b"", {"": Update(down, kernels.arrange(up))})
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


@NEEDS_GPU
def test_fp8_rows_come_back_as_their_twins_do(fast):
    x = random(70, HEAD) * torch.logspace(-3, 3, 70, device=DEVICE, dtype=DTYPE)[:, None]
    out = torch.empty_like(x)
    fast.expand(*fast.operand(x, Format.FP8)[:2], out)
    assert_close(out, restored(plain.operand(x, Format.FP8)), tolerance=0.01)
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
        ("interleave", phases, bias, None, None),
    ]:
        assert_close(getattr(fast, name)(*arguments), getattr(plain, name)(*arguments))


def test_products_that_round_by_row_count_are_run_apart():
    class Fickle(FusedKernels):
        def _multiply(self, x, matrix, rows, out):
            super()._multiply(x, matrix, rows, out)
            out *= 1 + len(out) / 1024

    kernels, matrix = Fickle(DTYPE, HEAD, 1e-6), Operand(random(2 * WIDTH, WIDTH))
    kernels.check_products([matrix], 512)
    pair, alone = make_pack(kernels, LANES[1:2] * 2), make_pack(kernels, LANES[1:2])
    x = random(pair.rows, WIDTH)
    together = kernels.swiglu(Operand(x), [matrix], pair)
    assert torch.equal(together[:256], kernels.swiglu(Operand(x[:256]), [matrix], alone))
    assert kernels.replays(alone)
    assert not kernels.replays(pair)
