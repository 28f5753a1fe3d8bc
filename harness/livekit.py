"""Runs LiveKit's own plugin for OpenAI's speech, in a process that has its packages.

Run as a script, this file imports nothing of inkmill's.
"""

import asyncio
import os
import subprocess
import sys

PINS = (
    "livekit-plugins-openai==1.8.9", "livekit-agents==1.8.10", "livekit==1.1.21", "livekit-api==1.2.2",
    "livekit-protocol==1.1.29", "livekit-blingfire==1.2.0", "livekit-local-inference==0.2.7",
    "opentelemetry-api==1.45.3", "opentelemetry-sdk==1.45.3", "opentelemetry-proto==1.45.3",
    "opentelemetry-semantic-conventions==0.66b3", "opentelemetry-exporter-otlp-common==0.66b3",
    "opentelemetry-exporter-otlp-proto-common==1.45.3", "opentelemetry-exporter-otlp-proto-http==1.45.3",
    "opentelemetry-exporter-http-transport==0.66b3", "googleapis-common-protos==1.76.0", "protobuf==7.37.1",
    "aiofiles==25.1.0", "colorama==0.4.6", "docstring_parser==0.18.0", "eval_type_backport==0.4.0",
    "json_repair==0.63.5", "nest-asyncio==1.6.0", "PyJWT==2.15.1", "watchfiles==1.3.0",
)  # fmt: skip


def hear_through_livekit(url, key, text):
    """The 16-bit samples that an agent would play, when it is told only where the server is."""
    from harness.overlays import overlay

    environment = os.environ | {"PYTHONPATH": str(overlay("livekit", *PINS)), "NO_PROXY": "*"}
    command = [sys.executable, "-P", __file__, f"{url}/v1", key, text]
    ran = subprocess.run(command, env=environment, capture_output=True)
    assert ran.returncode == 0, ran.stderr[-3000:].decode()
    return ran.stdout


async def _main(base_url, key, text):
    from livekit.plugins import openai

    speaker = openai.TTS(base_url=base_url, api_key=key)
    async with speaker.synthesize(text) as stream:
        async for audio in stream:
            sys.stdout.buffer.write(audio.frame.data.tobytes())
    await speaker.aclose()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
