"""What a job's work costs: in seconds on an H100, and in memory."""

from typing import NamedTuple

from inkmill.pipeline.engine import EngineOptions

OPERATIONS_PER_SECOND = 640e12  # Costs are seconds on an H100, which sustains this.


class Costs(NamedTuple):
    start: float  # once for the job
    step: float  # for each step that is computed, or each token of a text answer
    steps: float  # how many of those an output takes
    finish: float  # for each output

    def total(self, outputs: int) -> float:
        return self.start + outputs * (self.steps * self.step + self.finish)


def value_bytes(precision: str | None, options: EngineOptions) -> int:
    """The size of one weight on a GPU. With no `precision`, it is that of the working precision."""
    if precision in ("fp8", "int8"):
        return 1
    return 4 if options.precision == "fp32" else 2
