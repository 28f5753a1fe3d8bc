"""A worker's health over HTTP: /healthz fails only when it is hung, and /readyz until it takes jobs."""

import json
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from inkmill.infra.errors import Misconfigured
from inkmill.infra.queue.fleet import WorkerState


class Probes:
    """Answers from a thread of its own, so that it can also tell when the event loop has stopped."""

    def __init__(self, state: Callable[[], WorkerState], hang_seconds: float) -> None:
        self._state = state
        self._hang_seconds = hang_seconds
        self._last_beat = time.monotonic()

    async def beat(self) -> None:
        self._last_beat = time.monotonic()

    def answer(self, path: str) -> tuple[int, WorkerState]:
        state = self._state()
        if state is not WorkerState.LOADING and time.monotonic() - self._last_beat > self._hang_seconds:
            state = WorkerState.HUNG
        passes = {"/healthz": state is not WorkerState.HUNG, "/readyz": state.ready}
        return (404 if path not in passes else 200 if passes[path] else 503), state

    def serve(self, port: int) -> None:
        probes = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                status, state = probes.answer(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps({"state": state}).encode())

            def log_message(self, *_: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            def handle_error(self, *_: object) -> None:
                """A prober that hangs up early is no fault of ours."""

        try:
            server = Server(("", port), Handler)
        except OSError as error:
            raise Misconfigured(f"Cannot listen on --health-port {port}: {error.strerror}.") from None
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
