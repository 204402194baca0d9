"""Digests of what a result was made with: weights, files and code. None depends on where a file lies."""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# The first kind that a folder has is the one that gets loaded.
_WEIGHTS = ("*.safetensors", "*.bin", "model_world_size_*.pt", "actor/model_world_size_*.pt")
_BESIDE_THE_WEIGHTS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_LENGTH = 16
_DEPTH = 3


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_LENGTH]


def of_path(name: str) -> str | None:
    """Of a file, of a folder's episodes or weights, or of a hub model that is downloaded. Else there is none."""
    path = Path(name).expanduser()
    for file in (path, path / "episodes.jsonl"):
        if file.is_file() and not (path / "checkpoints").exists():  # a training run's log grows
            return _sha256(file)[:_LENGTH]
    folder = path if path.is_dir() else _downloaded(name)
    weights = _weight_files(folder) if folder else []
    return _of_files(weights) if weights else None


def of_configuration(name: str) -> str | None:
    """Of the config, the tokenizer and the chat template in a model's folder."""
    files = [file for file in sorted(Path(name).glob("*")) if file.suffix in _BESIDE_THE_WEIGHTS]
    return _of_files(files) if files else None


def of_code(file: Path) -> str:
    """The file's own digest, followed by one of the files beside it that it imports, if there are any."""
    files = [file]
    for each in files:
        files += [imported for imported in dict.fromkeys(_imports(each, file.parent)) if imported not in files]
    own = _sha256(file)[:_LENGTH]
    return own + _of_files(files[1:]) if files[1:] else own


def of_module(name: str) -> str | None:
    """Of a module of the user's, which is not run for this. One that is installed has none."""
    roots = [Path(root) for root in ["", *sys.path] if not root.startswith((sys.prefix, sys.base_prefix))]
    return next(map(of_code, _files_of(name, roots)), None)


def of_function(function: object, name: str) -> str:
    """Of its code and of the values that it reaches. What Python cannot look into is told apart by `name` alone."""
    return of_text(repr([re.sub(r"seed[-_ ]?\d+", "", name), _contents(function, _DEPTH)]))


def _contents(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes | int | float | Path | None):
        return value
    if isinstance(value, ModuleType | type | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_contents(constant, depth) for constant in value.co_consts]
    if not depth:
        return type(value).__name__
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, depth - 1)) for item in value)
    if isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, value.keywords]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        parts += [value.__globals__.get(name) for name in _names_in(value.__code__)]
        with suppress(ValueError):  # a variable that is not yet set
            parts += [cell.cell_contents for cell in value.__closure__ or ()]
    else:
        parts = [type(value), *vars(type(value)).values(), *getattr(value, "__dict__", {}).values()]
    return [_contents(part, depth - 1) for part in parts]


def _names_in(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _imports(file: Path, home: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # whoever runs it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
        else:
            continue
        for module in modules:
            if module.startswith("minigrid_agentloop"):
                continue
            yield from _files_of(module, [file.parent, home, Path.cwd()])


def _files_of(module: str, roots: Iterable[Path]) -> Iterator[Path]:
    for root in roots:
        path = root.joinpath(*module.split("."))
        yield from filter(Path.is_file, [Path(f"{path}.py"), path / "__init__.py"])


def _weight_files(folder: Path) -> list[Path]:
    """None at all while a download is incomplete."""
    for pattern in _WEIGHTS:
        for index in folder.glob(f"{pattern}.index.json"):
            shards = sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
            return shards if all(map(Path.is_file, shards)) else []
        files = sorted(folder.glob(pattern))
        if files:
            return files
    return []


def _downloaded(model: str) -> Path | None:
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return None
    from huggingface_hub import try_to_load_from_cache  # it is slow to import

    try:
        config = try_to_load_from_cache(model, "config.json")
    except ValueError:  # no model can have this name
        return None
    return Path(config).parent if isinstance(config, str) else None


def _of_files(files: Iterable[Path]) -> str:
    return of_text(" ".join(map(_sha256, files)))


def _sha256(file: Path) -> str:
    file = file.resolve()
    if file.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", file.name):  # the hub's cache has done it
        return file.name
    status = file.stat()
    return _read_once(file, status.st_size, status.st_ino, status.st_ctime_ns)


@cache
def _read_once(file: Path, *_version: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
