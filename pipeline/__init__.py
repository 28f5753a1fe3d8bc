"""Models, and the engines that run them. `load` puts one in this process."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inkmill.pipeline.local import Pipeline


def load(model: str | Path, **options: Any) -> "Pipeline":
    """Load a hub id, a folder or `sandbox`, as in `load("sandbox").generate("a red circle")`.

    The options are a worker's settings with underscores, such as `device`, `precision`, `revision`, `loras`
    and `max_n`. Raises SetupError.
    """
    from inkmill.pipeline.local import open_pipeline  # Every process imports this package, and few need that.

    return open_pipeline(model, options)
