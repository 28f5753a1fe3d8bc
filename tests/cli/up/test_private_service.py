import os
import socket
import subprocess
import sys

from harness.waiting import until

COMMAND = """
from urllib.parse import urlsplit
from inkmill.cli.up.private_service import private_service
with private_service("--model=sandbox", "--workers=0", ready=False) as client:
    print(urlsplit(client.submit({"prompt": "a"}).raw["events_url"]).port, flush=True)
    input()
"""


def test_a_private_service_ends_when_its_command_is_killed(tmp_path):
    def is_listening():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", COMMAND], env=environment, **pipes) as command:
        port = int(command.stdout.readline())
        assert is_listening()
        command.kill()
    until(lambda: not is_listening())
