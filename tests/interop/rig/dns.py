"""A name server on loopback, for which every name has the same address."""

from __future__ import annotations

import ipaddress
import socketserver
import struct
import threading
from typing import cast

HEADER = 12
RECORD_TYPES = {4: 1, 6: 28}  # A and AAAA, by IP version


class _Answer(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, reply_to = self.request
        end = query.index(0, HEADER) + 5  # the name's last byte, then its type and class
        address = cast("NameServer", self.server).address
        kind = RECORD_TYPES[address.version]
        found = int.from_bytes(query[end - 4 : end - 2]) == kind
        head = query[:2] + struct.pack("!5H", 0x8180, 1, found, 0, 0)
        record = struct.pack("!3HIH", 0xC000 + HEADER, kind, 1, 5, len(address.packed)) + address.packed
        reply_to.sendto(head + query[HEADER:end] + (record if found else b""), self.client_address)


class NameServer(socketserver.UDPServer):
    def __init__(self, port: int = 0, address: str = "127.0.0.1") -> None:
        super().__init__(("127.0.0.1", port), _Answer)
        self.address = ipaddress.ip_address(address)
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
