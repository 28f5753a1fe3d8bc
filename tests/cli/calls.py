"""Runs the commands that call a service."""

import contextlib
import io
from dataclasses import dataclass

from inkmill.cli.main import main

QUICK_FLAGS = ("--size", "64x64", "--steps", "2")


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def inkmill(service, *words, key=None, terminal=False):
    """Run a command in this process. That is quicker than `service.run`, but it cannot be sent a signal."""
    out, err = io.StringIO(), io.StringIO()
    out.isatty = lambda: terminal
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([*map(str, words), "--url", service.url, "--api-key", key or service.key])
        except SystemExit as stop:
            code = stop.code
    return Outcome(code, out.getvalue(), err.getvalue())
