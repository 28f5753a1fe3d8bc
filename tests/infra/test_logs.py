import json
import subprocess
import sys

from inkmill.client.version import VERSION

NOISY = """
import asyncio, logging, sys
from tqdm import tqdm
from inkmill.infra.logs import logging_as
from inkmill.infra.settings import Settings

async def fail():
    raise KeyError("a secret prompt")

async def main():
    asyncio.create_task(fail())
    await asyncio.sleep(0)

with logging_as("worker", Settings(log_format="auto", log_level="info")):
    for _ in tqdm(range(100), desc="Fetching", mininterval=0):
        tqdm(range(1), position=1, leave=False).close()
    print("A library's", "advice", file=sys.stderr)
    asyncio.run(main())
"""


def test_a_json_log_takes_in_bars_and_stray_lines_and_quotes_no_exception():
    done = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True, check=True)
    first, bar, advice, unseen = map(json.loads, done.stderr.splitlines())
    assert (first["message"], first["version"]) == ("Starting", VERSION)
    assert (bar["level"], bar["message"].partition(":")[0]) == ("info", "Fetching")
    assert (advice["level"], advice["message"]) == ("warning", "A library's advice")
    assert (unseen["error"], "secret" in done.stderr) == ("KeyError", False)
