"""A name server on loopback, for which every name is 127.0.0.1."""

from __future__ import annotations

import socket
import socketserver
import struct
import threading

HEADER, TYPE_A = 12, b"\x00\x01"


class _Answer(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, reply_to = self.request
        end = query.index(0, HEADER) + 5  # the name's last byte, then its type and class
        found = query[end - 4 : end - 2] == TYPE_A
        head = query[:2] + struct.pack("!5H", 0x8180, 1, found, 0, 0)
        record = struct.pack("!3HIH", 0xC000 + HEADER, 1, 1, 5, 4) + socket.inet_aton("127.0.0.1")
        reply_to.sendto(head + query[HEADER:end] + (record if found else b""), self.client_address)


class NameServer(socketserver.UDPServer):
    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Answer)
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
