"""Reading and writing files so that a crash loses nothing."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from minigrid_agentloop.errors import ConfigError

# An escaped backslash, a whole surrogate pair, or in the group half of one, which json writes and from_json refuses.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with _naming(path):
            yield scratch
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as parent:
        scratch = Path(parent, "new")
        scratch.mkdir()
        yield scratch
        if path.exists():
            path.rename(Path(parent, "old"))
        scratch.rename(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_user_text(path: Path, max_bytes: int) -> str:
    """Read a text file as editors save it: UTF-8 or UTF-16, with or without a BOM, any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path} is over the limit of {max_bytes} bytes. Shorten it.")
    try:
        text = data.decode(json.detect_encoding(data))  # it tells Unicode's encodings apart, and guesses at no other
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text: byte {error.start + 1} is invalid. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text: it holds a zero byte. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_installed(module: str) -> bool:
    """A bare folder by that name in the working directory can be imported too, and does not count."""
    spec = find_spec(module)
    return bool(spec and spec.origin)


def require(module: str, extra: str) -> None:
    if not is_installed(module):
        raise ConfigError(f"This needs more packages. In a checkout: pip install -e '.[{extra}]'")


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False, separators=(",", ":")) + "\n"


def append_jsonl(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with _naming(path), path.open("a", encoding="utf-8") as file:
        file.write("".join(map(json_line, records)))


@contextmanager
def rewriting_jsonl(path: Path) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Yield a function that keeps a record. Afterwards the file holds only those, and can be appended to."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as kept:
        yield lambda record: kept.write(json_line(record))


def read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    return (record for _, record in read_numbered_jsonl(path))


def read_numbered_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's object. A last line that a crash cut short is passed over; any other damage is an error."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if not line.strip(" \t\n\0"):
                    continue
                whole = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], line.rstrip("\0"))
                try:
                    record = from_json(whole, allow_inf_nan=False)
                except ValueError as error:
                    if str(error).startswith("EOF") and not line.endswith("\n"):
                        return
                    cause = str(error).replace("line 1 ", "")
                    raise ConfigError(
                        f"{path}, line {number}, is not JSON: {cause}. Fix or delete that line."
                    ) from None
                if not isinstance(record, dict):
                    raise ConfigError(f"{path}, line {number}, is not a JSON object. Fix or delete that line.")
                yield number, record
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or a scratch file that the user has never heard of."""
    try:
        yield
    except OSError as error:
        if error.filename is None or str(error.filename).endswith(".tmp"):
            error.filename = str(path)
        raise
