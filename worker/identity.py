"""What tells a worker, and its process, from the others in the fleet."""

import os
import secrets
import socket
from importlib.metadata import version
from typing import TypedDict

VERSION = version("inkmill")


class Identity(TypedDict):
    id: str
    version: str
    host: str
    pid: int


def new_identity() -> Identity:
    return Identity(
        id=f"worker_{secrets.token_hex(6)}", version=VERSION, host=socket.gethostname(), pid=os.getpid()
    )
