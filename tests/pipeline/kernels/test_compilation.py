"""What can be known of the GPU kernels without a GPU: that they compile, fit, and compile only once."""

import json
import os
import re
import subprocess
import sys

import pytest

from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.triton import attention, cached_attention, grouped, int8, pixels, routing, rows
from tests.pipeline.kernels.compile_for import EXPERT_CAPABILITIES

CAPABILITIES = ["80", "86", "89", "90", "100", "103", "120"]


@pytest.fixture(scope="module")
def reports():
    command = [sys.executable, "-m", f"{__package__}.compile_for", *CAPABILITIES]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_triton_kernel_fits_the_card_and_no_new_size_compiles_again(reports, capability):
    modules = (attention, int8, pixels, rows)
    for_experts = {"moments", "silu"}
    if int(capability) in EXPERT_CAPABILITIES:
        modules += (cached_attention, grouped, routing)
        for_experts = set()
    kernels = {name for module in modules for name, value in vars(module).items() if hasattr(value, "run")}
    needs_fp8 = {"expand"} if int(capability) < 89 else set()
    report = reports[capability]
    assert (
        set(report["names"])
        == {name for name in kernels if not name.startswith(("_", "follow"))} - needs_fp8 - for_experts
    )
    first, *later = report["counts"]
    assert later == [first, first]
    assert report["wide"]


def test_a_card_with_too_little_shared_memory_gets_the_next_tiling(reports):
    assert (reports["90"]["tile"], reports["89"]["tile"]) == (128, 64)


@pytest.mark.parametrize(
    ("part", "form"),
    [
        ("attention", Format.FULL),
        ("int8", Format.FULL),
        ("experts", Format.FULL),
        ("experts", Format.INT8),
        *(("products", form) for form in Format),
    ],
)
def test_hopper_kernels_compile_with_their_products_overlapped_and_their_sums_in_registers(part, form):
    pytest.importorskip("cuda.bindings", reason="this build of torch has no CUDA")
    from inkmill.pipeline.kernels import cuda_driver
    from inkmill.pipeline.kernels.hopper import modules

    _, log = cuda_driver.compile_source(modules.source(part, form), [*modules.OPTIONS, "--ptxas-options=-v"])
    assert "Performance Loss" not in log  # how ptxas reports that it serialized wgmma, or ignored setmaxnreg
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 16
