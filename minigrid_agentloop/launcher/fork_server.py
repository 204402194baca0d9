"""A Python that has imported verl once, and forks a process for whoever runs its stand-in.

A run has up to ten processes that start one after another, and each would spend over ten seconds on the same imports.
This file is run as a script, and imports nothing of ours, so that the stand-in starts at once:

    fork_server.py serve SOCKET STAND_IN MODULE...    imports the modules, and forks until its input is closed
    fork_server.py SOCKET ARGUMENT...                 does what `python ARGUMENT...` would, in such a fork
"""

import json
import os
import select
import socket
import sys
from contextlib import suppress

_MOST_FILES = 64
_ABOVE_ALL_FILES = 512


def serve(path: str, stand_in: str, *modules: str) -> None:
    import gc
    import multiprocessing
    import signal
    from importlib import import_module

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()
    print(flush=True)  # requests may come, and will wait
    os.dup2(2, 1)
    gc.disable()
    for module in modules:
        with suppress(Exception):  # the process that needs it will raise the error, into the run's log
            import_module(module)
    gc.freeze()
    gc.enable()
    multiprocessing.set_executable(stand_in)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _become(connection.detach())
            return
        connection.close()


def _become(descriptor: int) -> None:
    """Take the stand-in's open files, folder and environment, and run its program."""
    import atexit
    import fcntl
    import random
    import threading

    import numpy

    def out_of_the_way(file: int) -> int:
        moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _ABOVE_ALL_FILES)
        os.close(file)
        return moved

    def end_with_the_stand_in() -> None:
        connection.recv(1)
        os._exit(1)

    connection = socket.socket(fileno=out_of_the_way(descriptor))
    files = [out_of_the_way(file) for file in socket.recv_fds(connection, 1, _MOST_FILES)[1]]
    arguments, folder, environment, numbers = json.loads(connection.makefile().readline())
    for file, number in zip(files, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [path for path in environment.get("PYTHONPATH", "").split(":") if path and path not in sys.path]
    sys.stdout.reconfigure(write_through=True)  # type: ignore[union-attr]
    numpy.random.seed()
    random.seed()
    threading.Thread(target=end_with_the_stand_in, daemon=True).start()
    status = b"1"
    atexit.register(lambda: connection.sendall(status))  # registered first, and so run last
    try:
        _run_as_python_would(arguments)
        status = b"0"
    except SystemExit as exit:
        status = str(exit.code or 0).encode() if isinstance(exit.code, int | None) else b"1"
        raise


def _run_as_python_would(arguments: list[str]) -> None:
    import runpy

    if "-m" in arguments[:2]:
        module, *rest = arguments[arguments.index("-m") + 1 :]
        sys.argv = [module, *rest]
        sys.path.insert(0, os.path.realpath("."))
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    elif "-c" in arguments:  # as multiprocessing starts a process
        code, *rest = arguments[arguments.index("-c") + 1 :]
        sys.argv = ["-c", *rest]
        exec(code, {})
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


def stand_in(path: str, arguments: list[str]) -> None:
    numbers = []
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208  (pathlib is slow to import)
        with suppress(OSError):  # the listing's own
            os.fstat(number)
            numbers.append(number)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    socket.send_fds(connection, [b" "], numbers)
    connection.sendall(json.dumps([arguments, os.path.realpath("."), dict(os.environ), numbers]).encode() + b"\n")
    sys.exit(int(connection.recv(8) or 1))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(*sys.argv[2:])
    else:
        stand_in(sys.argv[1], sys.argv[2:])
