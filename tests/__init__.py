import os

from inkmill.pipeline.device.gpus import has_gpu

# Triton reads this when it is first imported, which any test that imports torch may cause.
if not has_gpu():
    os.environ.setdefault("TRITON_INTERPRET", "1")
