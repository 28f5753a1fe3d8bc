"""What a job's work costs, in seconds on an H100."""

from collections.abc import Sequence
from typing import NamedTuple

from inkmill.pipeline.diffusion.architecture import Architecture
from inkmill.pipeline.diffusion.request.fields import Request
from inkmill.pipeline.pictures.sizes import Size

_WRITTEN_SHARE = 1 / 4  # Most texts end well short of their limit.


class Costs(NamedTuple):
    start: float  # once for the job
    step: float  # for each step that is computed, or each token of a text answer
    steps: float  # how many of those an output takes
    finish: float  # for each output

    def total(self, outputs: int) -> float:
        return self.start + outputs * (self.steps * self.step + self.finish)


def price(architecture: Architecture, request: Request, size: Size, references: Sequence[Size]) -> Costs:
    """The costs of a planned request, whose step count and computed steps are final."""
    branches = len(request.prompts)
    start = architecture.condition_cost(references, branches)
    written = _WRITTEN_SHARE * request.max_tokens
    if request.output == "text":
        return Costs(start, architecture.token_cost, written, 0)
    if request.writes:
        start += written * architecture.token_cost
    steps = request.num_inference_steps
    if isinstance(request.steps_computed, list):
        steps = len(request.steps_computed)
    return Costs(
        start, branches * architecture.pass_cost(size, references), steps, architecture.decode_cost(size)
    )
