"""A web server on loopback that records what it is sent, and answers as it is told."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Call:
    method: str
    path: str
    headers: dict  # with lower-case names
    body: bytes
    time: float

    def json(self):
        return json.loads(self.body)


@dataclass
class Answer:
    status: int = 200
    body: object = b""  # bytes, or chunks to send with no length
    headers: dict = field(default_factory=dict)
    after: threading.Event | None = None  # held back until this is set


class Receiver:
    """The server. `calls` lists what it has received, and `serve` sets its answers."""

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        self.calls = []
        self._scripts = {}
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                receiver.calls.append(Call(self.command, self.path, headers, body, time.time()))
                script = receiver._scripts.get(self.path.partition("?")[0], [Answer()])
                answer = script.pop(0) if len(script) > 1 else script[0]
                if answer.after:
                    answer.after.wait(60)
                whole = isinstance(answer.body, bytes)
                with suppress(OSError):
                    self.send_response(answer.status)
                    length = {"Content-Length": len(answer.body)} if whole else {}
                    for name, value in (length | answer.headers | {"Connection": "close"}).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    for chunk in [answer.body] if whole else answer.body:
                        self.wfile.write(chunk)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server((host, port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve(self, path, *answers):
        """Give these answers in turn, and the last from then on. Bytes mean a 200. Returns the URL."""
        self._scripts[path] = [Answer(body=each) if isinstance(each, bytes) else each for each in answers]
        return self.url + path

    def webhooks(self, job_id):
        return [call for call in self.calls if call.method == "POST" and job_id.encode() in call.body]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
