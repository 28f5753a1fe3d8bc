"""How a checkpoint's linear layers make up a network's matrices."""

from typing import NamedTuple


class Layout(NamedTuple):
    """Layers that read the same input, and so are stacked into one product."""

    inner: int
    parts: dict[str, int]  # each layer's name in the checkpoint, and its columns
    aliases: tuple[str, ...] = ()  # what other tools call the whole stacked matrix
