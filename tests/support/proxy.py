"""A TCP proxy on loopback that mistreats what the server sends."""

import asyncio
from collections import Counter
from contextlib import suppress


class Proxy:
    """`fate(data)` decides for each chunk from the server: "pass", "cut", "stall", seconds of delay, or a coroutine."""

    def __init__(self, port, fate=lambda data: "pass"):
        self._port, self.fate = port, fate
        self.rewrite = lambda data: data
        self.counts = Counter()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._relay(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _relay(self, client_reader, client_writer):
        pumps, writers = [], [client_writer]
        try:
            with suppress(OSError):
                server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
                writers.append(server_writer)
                pumps.append(asyncio.create_task(self._pump(client_reader, server_writer, lambda data: "pass")))
                pumps.append(asyncio.create_task(self._pump(server_reader, client_writer, self._count_fate)))
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            for writer in writers:
                writer.close()

    def _count_fate(self, data):
        fate = self.fate(data)
        self.counts[fate if isinstance(fate, str) else "delay"] += 1
        self.counts["sockets"] += data.startswith(b"HTTP/1.1 101")
        return fate

    async def _pump(self, reader, writer, decide):
        with suppress(OSError):
            while data := await reader.read(65536):
                fate = decide(data)
                if fate == "cut":
                    return
                if asyncio.iscoroutine(fate):
                    await fate
                elif fate != "pass":
                    await asyncio.sleep(3600 if fate == "stall" else fate)
                writer.write(self.rewrite(data))
                await writer.drain()
