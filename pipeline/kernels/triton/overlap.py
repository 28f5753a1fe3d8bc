"""On Hopper, a short kernel is launched while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def overlapping(overlap: bool) -> dict[str, bool]:
    """The options for launching a kernel that begins with `follow`."""
    return {"overlap": overlap, "launch_pdl": overlap}


@triton.jit
def follow(overlap: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one be launched."""
    if overlap:
        gdc_wait()
        gdc_launch_dependents()
