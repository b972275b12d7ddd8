"""A loopback HTTP server whose answers a test writes."""

from __future__ import annotations

import http.server
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Asked:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


Answer = tuple[int, Mapping[str, str], bytes]


class Mock(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer: Callable[[Asked], Answer]) -> None:
        log: list[Asked] = []

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do(self) -> None:
                given = {name.lower(): value for name, value in self.headers.items()}
                asked = Asked(self.command, self.path, given, self.rfile.read(int(given.get("content-length", 0))))
                log.append(asked)
                status, headers, body = answer(asked)
                self.send_response_only(status)
                lowered = {
                    name.lower(): value for name, value in headers.items() if name.lower() != "transfer-encoding"
                }
                for name, value in ({"content-length": str(len(body))} | lowered).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do

        super().__init__(("127.0.0.1", 0), Handler)
        self.log, self.url = log, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
