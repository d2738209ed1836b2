"""Passes TCP connections on to the API server. As a program, it is the faulty network of the chaos tests.

`python -m tests.testbed.node.relay PORT SEED CHANCE` drops that share of the replies, with their connection.
After SIGUSR1, the connections that are open and idle then stay open and silent for good, as a hung watch does.
"""

import asyncio
import contextlib
import random
import signal
import socket
import sys
import time

_IDLE_S = 0.5


class Relay:
    def __init__(self, drops=lambda: False):
        self._drops = drops
        self._last_request = {}
        self._hung = set()

    def hang(self):
        self._hung |= {client for client, at in self._last_request.items() if time.monotonic() - at > _IDLE_S}

    async def serve(self, listener):
        async with await asyncio.start_server(self._connect, sock=listener) as server:
            await server.serve_forever()

    async def _connect(self, from_client, client):
        with contextlib.suppress(OSError), contextlib.closing(client):
            from_server, server = await asyncio.open_connection("127.0.0.1", 443)
            with contextlib.closing(server):
                ways = self._requests(from_client, server, client), self._replies(from_server, client)
                await asyncio.gather(*ways, return_exceptions=True)
        self._last_request.pop(client, None)

    async def _requests(self, source, server, client):
        with contextlib.closing(server):
            while data := await source.read(2**18):
                # A connection that is used again was no watch.
                self._hung.discard(client)
                self._last_request[client] = time.monotonic()
                server.write(data)
                await server.drain()

    async def _replies(self, source, client):
        with contextlib.closing(client):
            while (data := await source.read(2**18)) and not self._drops():
                if client not in self._hung:
                    client.write(data)
                    await client.drain()


async def _misbehave(port, seed, chance):
    dice = random.Random(seed)
    relay = Relay(lambda: dice.random() < chance)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, relay.hang)
    await relay.serve(socket.create_server(("127.0.0.1", port)))


if __name__ == "__main__":
    asyncio.run(_misbehave(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
