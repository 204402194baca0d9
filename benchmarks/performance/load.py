"""A client that costs far less than a server does, so that it can load one from the same machine."""

import json
import random
import selectors
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import psutil

from minigrid_agentloop.episode.actions import MOVES

Row = tuple[str, str, str]
_HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
_AT_ONCE, _GROUP, _TURNS = 64, 8, 20
_TEXT, _PING, _PONG = 0x81, 0x89, 0x8A


def play_at_random(port: int, steps: int, level: str = "GoToLocal", first_seed: int = 0) -> None:
    """Take `steps` steps as training would: 64 episodes at once, of up to 20 steps, in groups of 8 with one seed."""
    moves = [_frame(_TEXT, json.dumps({"type": "step", "data": {"command": move}}).encode()) for move in MOVES]
    tasks = ({"level": level, "seed": first_seed + episode // _GROUP} for episode in count())
    resets = (_frame(_TEXT, json.dumps({"type": "reset", "data": task}).encode()) for task in tasks)
    chance = random.Random(0)
    with selectors.DefaultSelector() as selector:
        for connection in [_connect(port) for _ in range(_AT_ONCE)]:
            selector.register(connection, selectors.EVENT_READ, bytearray())
            connection.sendall(next(resets))
        while selector.get_map():
            for key, _ in selector.select():
                for answer in _answers(key.fileobj, key.data):
                    if not answer.startswith(b'{"type":"observation"'):
                        raise RuntimeError(f"The server said: {answer!r}")
                    if steps <= 0:
                        selector.unregister(key.fileobj)
                        key.fileobj.close()
                    elif b'"done":true' in answer or b'"step_idx":%d,' % _TURNS in answer:
                        key.fileobj.sendall(next(resets))
                    else:
                        key.fileobj.sendall(chance.choice(moves))
                        steps -= 1


def cpu_seconds(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def peak_memory(run: subprocess.Popen) -> float:
    """Wait for the run. Return the GiB that it and its descendants held at most, sampled every ten seconds."""
    peak = 0
    while run.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            parent = psutil.Process(run.pid)
            peak = max(peak, sum(each.memory_full_info().pss for each in [parent, *parent.children(recursive=True)]))
            run.wait(10)
    if run.returncode:
        raise RuntimeError("The run failed.")
    return peak / 2**30


def _connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(_HANDSHAKE)
    while not connection.recv(4096).endswith(b"\r\n\r\n"):
        pass
    return connection


def _frame(kind: int, payload: bytes) -> bytes:
    return bytes([kind, 0x80 | len(payload), 0, 0, 0, 0]) + payload  # a mask of zeros; under 126 bytes


def _answers(connection: socket.socket, unread: bytearray) -> Iterator[bytes]:
    if not (received := connection.recv(65536)):
        raise ConnectionError("The server closed a connection.")
    unread += received
    while len(unread) >= 4:
        start, length = (4, int.from_bytes(unread[2:4])) if unread[1] == 126 else (2, unread[1])
        if len(unread) < start + length:
            return
        kind, payload = unread[0], bytes(unread[start : start + length])
        del unread[: start + length]
        if kind == _PING:
            connection.sendall(_frame(_PONG, payload))
        else:
            yield payload
