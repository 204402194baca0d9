"""The bundled server as a child process, which cannot outlive its parent."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from minigrid_agentloop.config.settings import EnvSettings
from minigrid_agentloop.errors import RunError


class BundledServer:
    def __init__(self, xland_file: str | None = None, levels_file: str | None = None) -> None:
        flags = ["--port=0", "--stop-with-stdin"]
        if xland_file:
            flags.append(f"--xland-file={xland_file}")
        if levels_file:
            flags.append(f"--levels-file={levels_file}")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "minigrid_agentloop", "serve", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._url = ""

    def url(self) -> str:
        """Wait until the server listens."""
        assert self._process.stdout
        while not self._url:
            line = self._process.stdout.readline()
            if not line:
                raise RunError("The bundled server did not start. Run `minigrid-agentloop serve` to see why.")
            if line.startswith("Serving on "):
                self._url = line.split()[-1]
        return self._url

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextmanager
def server_url(settings: EnvSettings) -> Iterator[Callable[[], str]]:
    """Yield a function that gives the configured URL or, where there is none, waits for a bundled server's."""
    if configured := settings.url:
        yield lambda: configured
        return
    server = BundledServer(settings.xland_file, settings.levels_file)
    try:
        yield server.url
    finally:
        server.stop()
