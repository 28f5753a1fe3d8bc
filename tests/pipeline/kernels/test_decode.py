"""Speech's kernels against their plain twins: on the GPU where there is one, else in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch

from inkmill.pipeline.kernels.decode.fused import FusedDecodeKernels
from inkmill.pipeline.kernels.decode.plain import DecodeKernels
from inkmill.pipeline.kernels.decode.select import disagreements

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32


def test_each_kernel_gives_what_its_plain_twin_does():
    assert disagreements(FusedDecodeKernels(), DEVICE, DTYPE) == []


def test_the_check_notices_a_kernel_that_is_slightly_wrong():
    class Late(DecodeKernels):
        def attend(self, qkv, shape, gains, places, layer, offset):
            return super().attend(qkv, shape, gains, places, layer, offset + 1)

    assert {name.split()[0] for name in disagreements(Late(), DEVICE, DTYPE)} == {"attention"}


def test_codes_are_drawn_from_the_likeliest_in_proportion_to_their_tempered_chances():
    draws = 1000
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(draws, 4)
    uniform = (torch.arange(draws) + 0.5) / draws
    drawn = DecodeKernels().sample(logits, torch.full((draws,), 0.5), torch.full((draws,), 3.0), uniform)
    assert drawn.bincount().tolist() == pytest.approx(
        [0, draws * 4 / 29, draws * 9 / 29, draws * 16 / 29], abs=1
    )


@pytest.mark.parametrize(("capability", "shared_kib"), [(86, 99), (90, 227), (100, 227)])
def test_the_kernels_compile_and_fit_other_cards(capability, shared_kib):
    command = [sys.executable, "-m", f"{__package__}.compile_speech_for", str(capability)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert 0 < max(json.loads(printed).values()) <= shared_kib * 1024


def test_hoppers_kernels_compile_with_everything_in_registers():
    pytest.importorskip("cuda.bindings", reason="this build of torch has no CUDA")
    from inkmill.pipeline.kernels import cuda_driver
    from inkmill.pipeline.kernels.decode import hopper

    _, log = cuda_driver.compile_source(hopper.source(), [*hopper.OPTIONS, "--ptxas-options=-v"])
    assert log.count(" 0 bytes spill stores") == log.count("bytes spill stores") >= 3
