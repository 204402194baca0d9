"""`report --watch`: the page on loopback, made anew when a run has logged more."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from minigrid_agentloop.errors import ConfigError, MinigridError, suggest
from minigrid_agentloop.evaluation.plan import PLAN
from minigrid_agentloop.evaluation.report.page import render
from minigrid_agentloop.evaluation.report.sources import find_results, read_sources
from minigrid_agentloop.storage.run_folder import CONFIG, EPISODES, METRICS, is_in_use

_HOST = "127.0.0.1"


def make_server(folders: Sequence[Path], threshold: float, port: int) -> HTTPServer:
    @lru_cache(maxsize=1)
    def page_of(version: str) -> str:
        notices = awaited(folders)
        try:
            return render(read_sources([each for each in folders if find_results(each)]), threshold, version, notices)
        except (MinigridError, OSError) as error:  # a run may be rewinding its logs
            return render([], threshold, version, [*notices, f"Waiting. {error}"])

    class Handler(BaseHTTPRequestHandler):
        timeout = 2  # a browser opens spare connections, and says nothing on them

        def do_GET(self) -> None:
            # A page from elsewhere could otherwise read this one, through a name that it points at loopback.
            if self.headers.get("Host", "").partition(":")[0] not in (_HOST, "localhost"):
                self.send_error(HTTPStatus.FORBIDDEN)
            elif self.path not in ("/", "/version"):
                self.send_error(HTTPStatus.NOT_FOUND)
            else:
                version = _version_of(folders)
                body = (page_of(version) if self.path == "/" else version).encode()
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "text/html; charset=utf-8")
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.connection.settimeout(None)
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    try:
        return HTTPServer((_HOST, port), Handler)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None


def awaited(folders: Sequence[Path]) -> list[str]:
    """A run may not have begun, but its name may also be mistyped."""
    notices = []
    for folder in folders:
        if not folder.exists():
            nearest = suggest(folder.name, [each.name for each in folder.parent.glob("*/")])
            notices.append(f"Waiting for {folder}, which does not exist.{nearest}")
        elif not find_results(folder):
            notices.append(f"Waiting for {folder}, which holds no results yet.")
    return notices


def _version_of(folders: Sequence[Path]) -> str:
    facts: list[object] = [awaited(folders)]
    for found in (each for folder in folders for each in find_results(folder)):
        facts += [found, is_in_use(found)]
        for name in (CONFIG, PLAN, METRICS, EPISODES):
            with suppress(FileNotFoundError):
                status = (found / name).stat()
                facts += [name, status.st_size, status.st_mtime_ns]
    return str(zlib.crc32(repr(facts).encode()))
