"""A store that keeps thousands of requests waiting at little cost: `python -m rig.delays PORT`.

/BUCKET/MILLISECONDS/ANYTHING is 16 KiB of zeros, sent whole after that delay. Listings are refused.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys

from .wire import Fault, error_reply

SIZE = 16 << 10
HEAD = f'HTTP/1.1 200 OK\r\nETag: "0"\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\nContent-Length: {SIZE}\r\n\r\n'


async def answer(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
        while True:
            method, target, _ = (await source.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
            if "?" in target:
                sink.write(error_reply(Fault(status=403), method))
                return
            await asyncio.sleep(int(target.split("/")[2]) / 1000)
            sink.write(HEAD.encode() + bytes(0 if method == "HEAD" else SIZE))


async def serve(port: int) -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
