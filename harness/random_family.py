"""A plug-in family that serves any checkpoint with random weights, made on the worker's device."""

import os
from dataclasses import replace
from pathlib import Path

from inkmill.pipeline import catalog

NAME = "random-weights"
OWN_TRANSFORMERS = "RANDOM_OWN_TRANSFORMERS"  # With this variable, each family's transformer is different.


def open_family(source, revision, limits, loras):
    model = catalog.open_model(source, revision, limits, loras)
    load = model.load

    def load_random(options):
        from harness import full_size, hunyuan_full_size, speech_checkpoint  # The API must not import torch.

        if model.family == "hunyuan-image-3.0":
            return load(options, hunyuan_full_size.evenly_routed_weights)
        if model.family == "qwen3-tts":
            return speech_checkpoint.random_engine(source, endless=True, keep=False, **vars(options))[0]

        def open_weights(component, device, dtype):
            weights = full_size.random_weights(component, device, dtype)
            if component == "transformer" and os.environ.get(OWN_TRANSFORMERS):
                return replace(weights, salt=model.family)
            return weights

        return load(options, open_weights)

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
