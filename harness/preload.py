"""What the fork server imports, so that none of its children has to."""

import gc
import importlib
import os
import threading

from tqdm import tqdm

tqdm.set_lock(threading.RLock())  # its usual lock is a named semaphore, which a killed child would leak
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in (
    "api.process",
    "worker.process",
    "infra.store.s3",
    "cli.wiring",
    "pipeline.diffusion.runtime.loading",
):
    importlib.import_module(f"inkmill.{name}")
gc.freeze()  # or each child's first full collection would copy every page that it shares
