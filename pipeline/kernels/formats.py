"""Which layers run in fp8."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from inkmill.pipeline.errors import SetupError


class Fp8Choice:
    """Every layer that asks, except those that one of the operator's patterns keeps in bf16."""

    def __init__(self, keep: Sequence[str]) -> None:
        self._keep = keep
        self._matched: set[str] = set()

    def allows(self, *names: str) -> bool:
        """`names` are the layers of one packed matrix. A pattern matches any run of a name's parts."""
        matched = {
            pattern for pattern in self._keep for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        self._matched |= matched
        return not matched

    def finish(self) -> None:
        if idle := [pattern for pattern in self._keep if pattern not in self._matched]:
            raise SetupError(
                f"--keep-bf16 {', '.join(idle)} matches no layer that would run in fp8. Patterns look like "
                "transformer_blocks.31, img_mlp or language_model.layers.*.mlp."
            )
