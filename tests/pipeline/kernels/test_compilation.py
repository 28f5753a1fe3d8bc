"""What can be known of the GPU kernels without a GPU: that they compile, fit, and compile only once."""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99)], ids=["A100", "L40S"])
def test_triton_kernels_fit_the_card_and_no_new_size_compiles_again(capability, shared_kib):
    command = [sys.executable, "-m", f"{__package__}.compile_for", str(capability), str(shared_kib * 1024)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    report = json.loads(printed)
    first, *later = report["counts"]
    assert first >= 8
    assert later == [first, first]
    assert report["shared"] <= shared_kib * 1024
    assert report["wide"]


def test_hopper_kernels_compile_with_their_products_overlapped():
    pytest.importorskip("cuda.bindings", reason="this build of torch has no CUDA")
    from inkmill.pipeline.kernels import cuda_driver, hopper

    binary, log = cuda_driver.compile_source(hopper.source(), [*hopper.OPTIONS, "--ptxas-options=-v"])
    assert all(name in binary for name in (b"attend", b"qkv_bf16", b"swiglu_fp8", b"accumulate_bf16"))
    assert "Performance Loss" not in log  # how ptxas reports that it serialized wgmma, or ignored setmaxnreg
