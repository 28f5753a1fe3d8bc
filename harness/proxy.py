"""Stands between clients and a Redis on loopback, and loses the replies that it is told to."""

import socket
import socketserver
import threading
from contextlib import suppress


class LossyProxy:
    """Drops the reply to each request whose bytes make `loses` return true. Redis still runs the request."""

    def __init__(self, redis_port):
        self.loses = lambda request: False
        self.lost = 0
        proxy = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection(("127.0.0.1", redis_port)) as redis:
                    proxy._relay(self.request, redis)

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self.url = f"redis://127.0.0.1:{self._server.server_address[1]}/0"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def lose_each_once(self, containing=b"EVALSHA"):
        """Lose the reply to each such request, but not to its repeat."""
        seen = set()

        def loses(request):
            is_new = containing in request and request not in seen
            seen.add(request)
            return is_new

        self.loses = loses

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _relay(self, client, redis):
        doomed = threading.Event()
        for end in (client, redis):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def pass_requests():
            with suppress(OSError):
                while request := client.recv(1 << 20):
                    if self.loses(request):
                        doomed.set()
                    redis.sendall(request)
                redis.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=pass_requests, daemon=True).start()
        while reply := redis.recv(1 << 20):
            if doomed.is_set():
                self.lost += 1
                return
            client.sendall(reply)
