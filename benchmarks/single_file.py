"""Writes a full-size transformer as ComfyUI's single file of rotated int8, loads it on the GPU and draws."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.report import Report
from benchmarks.timing import gpu_and_torch
from harness.full_size import Bench, configuration, random_weights
from harness.random_checkpoint import empty_components, random_tensor
from harness.single_files import ROTATED, comfy_transformer, quantized, rotated_int8
from harness.small_checkpoint import pixels
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.weights.components import open_component


class Timed:
    """The file's weights, with the time from their opening until the network has all of them."""

    def __init__(self, path, device, dtype):
        self._began = time.perf_counter()
        options = EngineOptions(transformer=str(path))
        self._weights = open_component(
            Checkpoint.locate(str(configuration())), options, "transformer", device, dtype
        )

    def __getattr__(self, name):
        return getattr(self._weights, name)

    def finish(self):
        self._weights.finish()
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._began


def write_file(path):
    network = empty_components(configuration())["transformer"]
    tensors = {name: random_tensor(name, each.shape, "cuda") for name, each in network.state_dict().items()}
    save_file(quantized(comfy_transformer(tensors), ROTATED, rotated_int8), path)


def main():
    report = Report(gpu_and_torch())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transformer.safetensors")
        write_file(path)
        opened = []

        def open_weights(part, device, dtype):
            if part != "transformer":
                return random_weights(part, device, dtype)
            opened.append(Timed(path, device, dtype))
            return opened[-1]

        bench = Bench(weights=open_weights, precision="int8", transformer=str(path))
        size = path.stat().st_size / 1e9
        report.add(
            "seconds to load it, from the page cache, and prove the kernels", opened[0].seconds, gb=size
        )
        picture = pixels(bench.draw(num_inference_steps=8))
        report.add("the deviation of its 1024x1024 picture, of 255", picture.std(), at_least=1)

        alone = Timed(path, torch.device("cuda"), torch.bfloat16)
        for layout in bench.model.architecture.layouts().values():
            for layer, rows in layout.parts.items():
                alone.take_rotated(f"{layer}.weight", rows, layout.inner)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - alone._began
        report.add("seconds to read its matrices alone", seconds, gb_per_second=size / seconds)
    return report.finish(None)


if __name__ == "__main__":
    sys.exit(main())
