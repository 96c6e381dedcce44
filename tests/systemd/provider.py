"""A provider that counts the calls it receives."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(ThreadingHTTPServer):
    """It answers `/slow` only once `may_answer` is set."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.received: list[str] = []
        self.may_answer = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Provider

    def do_POST(self) -> None:
        self.server.received.append(self.path)
        if self.path == "/slow":
            self.server.may_answer.wait()
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
