"""A mirror of the Hugging Face hub on loopback. It serves a folder's files by name, and cannot list them."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Mirror:
    def __init__(self, root):
        self.root = root
        self.downloads = []

    def publish(self, model, files):
        """A number in place of a file's bytes makes a sparse file of that size."""
        folder = self.root / model
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("wb") as file:
                if isinstance(content, int):
                    file.truncate(content)
                else:
                    file.write(content)


@contextmanager
def mirror_of_the_hub(folder):
    """This process asks it in place of the hub, with an empty cache."""
    mirror = Mirror(folder / "published")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, _, rest = self.path.lstrip("/").partition("/resolve/")
            file = mirror.root / model / rest.partition("/")[2]
            if not file.is_file():
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(bytes(file)).hexdigest())
            self.send_header("Content-Length", str(file.stat().st_size))
            self.end_headers()
            if self.command == "GET":
                mirror.downloads.append(file.name)
                self.wfile.write(file.read_bytes())

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        yield mirror
        server.shutdown()
