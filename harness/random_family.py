"""A plug-in family that serves any picture checkpoint with random weights, made on the worker's device."""

import os
from pathlib import Path

from inkmill.pipeline import catalog

NAME = "random-weights"


def open_family(source, revision, limits, loras):
    model = catalog.open_model(source, revision, limits, loras)
    load = model.load

    def load_random(options):
        from harness import full_size, hunyuan_full_size  # The API must not import torch.

        if model.family == "hunyuan-image-3.0":
            return load(options, hunyuan_full_size.evenly_routed_weights)
        return load(options, full_size.random_weights)

    model.load = load_random
    return model


def install(folder: Path) -> None:
    """Offer the family to the processes that this one starts."""
    about = folder / "random_family-1.dist-info"
    about.mkdir(parents=True, exist_ok=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: random_family\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[{catalog.ENTRY_POINTS}]\n{NAME} = {__name__}:open_family\n")
    paths = (folder, Path(__file__).parents[1], os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
