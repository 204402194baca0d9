"""The notebooks of a training run, as markdown files that a user may seed or edit at any time."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from minigrid_agentloop.config.settings import MemorySettings
from minigrid_agentloop.episode.notebook import fit
from minigrid_agentloop.episode.types import Episode, Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_user_text, write_text

MAX_BYTES = 2**20
SEED = "seed.md"
SHARED = "shared_train.md"
_OURS = ".written"  # a digest of each text that training wrote, which tells it from a user's edit
Texts = dict[str, str]  # by file name


def chain_name(settings: MemorySettings, rank: int, rollout: int) -> str:
    return SHARED if settings.mode == "shared" else f"rank{rank}_br{rollout}_train.md"


def chain_names(settings: MemorySettings, groups: int, group_size: int) -> list[str]:
    names = (chain_name(settings, rank, rollout) for rank in range(groups) for rollout in range(group_size))
    return [] if settings.mode == "none" else list(dict.fromkeys(names))


def copy_for(task: Task, texts: Texts) -> str:
    """The notebook that a held-out episode reads. Seeds take the chains in turn."""
    return texts[sorted(texts)[task.seed % len(texts)]] if texts else ""


def rewrites(settings: MemorySettings, ranked_groups: list[tuple[int, list[Episode]]]) -> Texts:
    """Where episodes share a notebook, the one with the highest reward that changed it has the last word."""
    changes = [
        (episode.reward or 0.0, chain_name(settings, rank, rollout), episode.rewrite.notebook)
        for rank, group in ranked_groups
        for rollout, episode in enumerate(group)
        if not episode.error and episode.rewrite and episode.rewrite.notebook != episode.attempts[0].notebook
    ]
    return {name: text for _, name, text in sorted(changes, key=lambda change: change[0])}


class Notebooks:
    def __init__(
        self, folder: Path, names: list[str], settings: MemorySettings, count_tokens: Callable[[str], float]
    ) -> None:
        self._folder = folder
        self._names = names
        self._settings = settings
        self._count_tokens = count_tokens
        self._last_read: Texts = {}
        self._at_start: Texts = {}
        self.flawed: list[str] = []  # the files that the last reading had to cut, or could not read

    def read(self) -> Texts:
        """A chain that has no file yet starts from seed.md, or empty."""
        self.flawed = []
        self._last_read = whole = {name: self._whole(name) for name in self._names}
        texts = {name: fit(text, self._settings, self._count_tokens) for name, text in whole.items()}
        self.flawed += [name for name in whole if texts[name].split() != whole[name].split()]
        return texts

    def begin_step(self) -> Texts:
        texts = self.read()
        self._at_start = self._last_read
        return texts

    def commit(self, changes: Texts) -> None:
        """A file that the user has edited since the step began is left as the user wants it."""
        self.flawed = []
        untouched = [name for name in changes if self._whole(name) == self._at_start[name]]
        self._write({name: changes[name] for name in untouched if name not in self.flawed})

    def restore(self, saved: Texts) -> None:
        """Undo what training wrote after `saved`. What a user wrote stays."""
        record = self._folder / _OURS
        ours = set(record.read_text().split()) if record.exists() else set()
        due = {}
        for name, text in saved.items():
            if not (self._folder / name).exists():
                if text:
                    due[name] = text
            elif _digest(name, self._whole(name)) in ours:
                due[name] = text
        self._write(due)

    def _whole(self, name: str) -> str:
        path = next((path for path in (self._folder / name, self._folder / SEED) if path.exists()), None)
        try:
            return read_user_text(path, MAX_BYTES).strip() if path else ""
        except ConfigError:
            if name not in self._last_read:
                raise
            self.flawed.append(name)  # a slip in an editor must not end a run
            return self._last_read[name]

    def _write(self, texts: Texts) -> None:
        if not texts:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / _OURS).open("a") as record:
            record.write("".join(f"\n{_digest(name, text)}" for name, text in texts.items()))
        for name, text in texts.items():
            write_text(self._folder / name, f"{text}\n")


def _digest(name: str, text: str) -> str:
    return hashlib.sha256(f"{name}\n{text}".encode()).hexdigest()[:16]
