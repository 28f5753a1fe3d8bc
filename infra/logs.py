"""Logs: one line an event, as JSON or as text, with whatever was passed in `extra` (such as `job`)."""

import io
import json
import logging
import math
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TextIO, cast

from inkmill.infra.settings import Settings

log = logging.getLogger(__name__)

_REDRAW_SECONDS = 10
_CURSOR_MOVE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Formatter(logging.Formatter):
    def __init__(self, process: str, *, as_json: bool, tracebacks: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json
        self._tracebacks = tracebacks

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's own words may quote a prompt or a secret; its type and place cannot.
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            fields["error"] = type(error).__name__
            fields["at"] = " < ".join(f"{Path(at.filename).name}:{at.lineno}" for at in reversed(frames))
            if self._tracebacks:
                fields["traceback"] = self.formatException(record.exc_info)
        moment, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        message = record.getMessage().strip()
        if record.name == "asyncio" and not self._tracebacks:  # its later lines quote the exception
            message = message.partition("\n")[0]
        if self._as_json:
            head = {
                "time": moment.isoformat(timespec="milliseconds"),
                "level": level,
                "process": self._process,
            }
            return json.dumps({**head, "message": message, **fields}, default=str)
        details = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{moment.astimezone():%H:%M:%S} {level:7} {self._process:6} {message}{details}"


class _Relay(io.TextIOBase):
    """Stands in for standard error, and logs what libraries print there, such as a download's bar."""

    def __init__(self) -> None:
        self._descriptor = sys.stderr.fileno()
        self._unfinished = ""
        self._redrawn_at = -math.inf

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str, /) -> int:
        if text.startswith("\r"):
            if time.monotonic() - self._redrawn_at >= _REDRAW_SECONDS:
                self._redrawn_at = time.monotonic()
                self._log(logging.INFO, text)
        else:
            *lines, self._unfinished = (self._unfinished + _CURSOR_MOVE.sub("", text)).split("\n")
            for line in lines:
                self._log(logging.WARNING, line)
        return len(text)

    def _log(self, level: int, line: str) -> None:
        if line.strip():
            log.log(level, "%s", line)


@contextmanager
def logging_as(process: str, settings: Settings) -> Iterator[None]:
    """Set up logging. If the log is JSON, whatever else is printed to standard error is logged too."""
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, as_json=as_json, tracebacks=settings.log_level == "debug"))
    # Libraries stay at `warning`: below it, httpx and botocore print URLs and signatures.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("inkmill").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # it would report a failed write by writing to the relay
    log.info("Starting", extra={"version": version("inkmill")})
    with redirect_stderr(cast(TextIO, _Relay())) if as_json else nullcontext():
        yield
