"""An outside service on loopback, for the tests of the HTTP task."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


def reply(status=200, body=b"", **headers):
    """The bytes of a response. A body that is not bytes is sent as JSON."""
    if not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"content_type": "application/json", **headers}
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    head = [f"HTTP/1.1 {status} Reason", f"Content-Length: {len(body)}", "Connection: close", *lines]
    return "\r\n".join([*head, "", ""]).encode() + body


class Service(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = []
        self.answers = [reply()]
        self.stopping = threading.Event()

    def answer(self, *answers):
        """Give these in turn, and the last for ever. Each is bytes, or a function from a request to
        bytes or to an iterator of them."""
        self.answers = list(answers)

    def drip(self, start):
        """Answer with `start`, and then with one byte at a time, for ever."""

        def chunks(_):
            yield start
            while not self.stopping.wait(0.02):
                yield b"x"

        self.answer(chunks)

    def sent(self, header):
        return [request.headers[header] for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        answers = self.server.answers
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        answer = answer(request) if callable(answer) else answer
        with suppress(OSError):
            for chunk in [answer] if isinstance(answer, bytes) else answer:
                self.wfile.write(chunk)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


@contextmanager
def serving(tls=None):
    with Service() as service:
        if tls:
            service.socket = tls.wrap_socket(service.socket, server_side=True)
        service.url = f"{'https' if tls else 'http'}://127.0.0.1:{service.server_port}"
        thread = threading.Thread(target=service.serve_forever, args=[0.01])
        thread.start()
        try:
            yield service
        finally:
            service.stopping.set()
            service.shutdown()
            thread.join()
