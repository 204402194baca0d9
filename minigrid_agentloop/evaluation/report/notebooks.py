"""How a run's notebooks changed, as differences from step to step."""

import difflib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.storage.run_folder import NOTEBOOKS

MAX_CHAINS = 4
MAX_VERSIONS = 20


@dataclass(frozen=True)
class History:
    name: str
    changes: int
    versions: list[tuple[int, list[tuple[str, str]]]]  # a step, and its lines, each `added`, `removed` or `kept`


def histories(folder: Path) -> list[History]:
    chains: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for record in read_jsonl(folder / NOTEBOOKS) if (folder / NOTEBOOKS).exists() else ():
        chains[record["name"]].append((record["step"], record["text"]))
    return [_history(name, chains[name]) for name in sorted(chains)[:MAX_CHAINS]]


def _history(name: str, texts: list[tuple[int, str]]) -> History:
    """Versions are spread evenly from the first to the last."""
    spread = {round(place * (len(texts) - 1) / (MAX_VERSIONS - 1)) for place in range(MAX_VERSIONS)}
    versions = []
    before = ""
    fates = {"+": "added", "-": "removed", " ": "kept"}
    for step, text in (texts[index] for index in sorted(spread)):
        lines = difflib.ndiff(before.splitlines(), text.splitlines())
        versions.append((step, [(fates[line[0]], line[2:]) for line in lines if line[0] in fates]))
        before = text
    return History(name, len(texts), versions)
