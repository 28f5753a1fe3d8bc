"""The job that `inkmill doctor` runs, to show that a model's engine works on a device."""

import time
from dataclasses import replace
from pathlib import Path

from inkmill.pipeline import catalog
from inkmill.pipeline.checkpoint import SANDBOX
from inkmill.pipeline.device.operations import free_bytes
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits, NativeModel
from inkmill.pipeline.kernels.select import find_device
from inkmill.pipeline.weights.files import check_weights_in


def run_trial_job(model: NativeModel, source: str, options: EngineOptions) -> str:
    """Load the model and run its warm-up, which is a small job from the prompt to the file.

    The miniature stands in for weights that would have to be downloaded, or that might crowd a worker which
    is running already. Raises SetupError.
    """
    began = time.perf_counter()
    obstacle = _obstacle(source, options)
    if obstacle:
        miniature = catalog.open_model(SANDBOX, None, Limits())
        assert isinstance(miniature, NativeModel)
        engine = miniature.load(EngineOptions(device=options.device, precision=_plain_precision(options)))
    else:
        engine = model.load(replace(options, gpus=1))
    engine.warm_up()
    seconds = time.perf_counter() - began
    outcome = f"loaded and ran a small job on the {engine.provenance.device} in {seconds:.1f} s."
    if obstacle:
        return f"The weights were not loaded, since {obstacle}. In their place, {SANDBOX} {outcome}"
    return f"The model {outcome}"


def _obstacle(source: str, options: EngineOptions) -> str | None:
    """Why the model's own weights are not tried. Those on disk have at least their headers checked."""
    if source == SANDBOX:
        return None
    if not Path(source).is_dir():
        return "they are on the hub"
    if options.transformer or options.text_encoder or options.vae:
        return "single files replace some of them"
    files = check_weights_in(Path(source))
    stored_bytes = sum(file.stat().st_size for file in files)
    if 2 * stored_bytes > free_bytes(find_device(options.device), None):
        return "they would fill over half of the free memory"
    return None


def _plain_precision(options: EngineOptions) -> str | None:
    """The miniature is too narrow for eight bits, which the check of the kernels has tried."""
    return options.precision if options.precision in ("bf16", "fp32") else None
