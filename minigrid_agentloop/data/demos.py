"""A set of demonstrations in a folder: which episodes are kept, and why the others were not."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.episode.types import Episode, Reply, Task, Turn
from minigrid_agentloop.files import append_jsonl, read_jsonl, rewriting_jsonl, write_text
from minigrid_agentloop.policies.bot import LOST
from minigrid_agentloop.storage.run_folder import EPISODES

FORMAT_VERSION = 1
DROPPED = "dropped.jsonl"
COUNTS = "demos.json"
_THOUGHT_LABEL = re.compile(r"thought[^\w:]{0,8}:", re.IGNORECASE)
_ACTION_LABEL = re.compile(r"^[^\w\n]{0,16}action[^\w:]{0,8}:", re.IGNORECASE | re.MULTILINE)


class DemoFilter:
    def __init__(self, settings: Settings, prompt_format: PromptFormat) -> None:
        self._settings = settings.demos
        self._missions = settings.missions
        self._format = prompt_format

    def best_of(self, tries: list[Episode]) -> Episode:
        return in_format(max(tries, key=self.merit), self._format)

    def merit(self, episode: Episode) -> tuple[bool, bool, float, int]:
        passes = self.fault(in_format(episode, self._format)) is None
        return passes, episode.error is None, episode.reward or 0.0, -len(episode.turns)

    def fault(self, episode: Episode) -> str | None:
        wanted = self._settings
        faults = {
            "held_out": episode.task.split != "train" or self._missions.is_held_out(episode.mission),
            "bot_lost": episode.error == LOST,
            "error": episode.error is not None,
            "used_memory": episode.notebook is not None or bool(episode.earlier),
            "no_success": wanted.only_successes and not episode.success,
            "low_reward": wanted.min_reward is not None and (episode.reward or 0.0) < wanted.min_reward,
            "too_long": wanted.max_turns is not None and len(episode.turns) > wanted.max_turns,
            "nothing_to_learn": not any(turn.reply.trained for turn in episode.turns),
        }
        return next((name for name, found in faults.items() if found), None)


class DemoSet:
    """Each seed is settled once, in one of two files. Only errors are tried again."""

    def __init__(self, out_dir: Path, demo_filter: DemoFilter) -> None:
        self._out_dir = out_dir
        self._filter = demo_filter
        self._fates: dict[Task, str] = {}
        with rewriting_jsonl(out_dir / EPISODES) as keep:
            if (out_dir / EPISODES).exists():
                for record, episode in read_log(out_dir / EPISODES):
                    keep(record)
                    self._fates[episode.task] = "kept"
        dropped = read_jsonl(out_dir / DROPPED) if (out_dir / DROPPED).exists() else []
        with rewriting_jsonl(out_dir / DROPPED) as keep:
            for record in dropped:
                if record["why"] != "error":
                    keep(record)
                    self._fates[Task(record["level"], record["seed"], record["split"])] = record["why"]

    def missing(self, tasks: Iterable[Task]) -> list[Task]:
        return [task for task in tasks if task not in self._fates]

    def offer(self, tries: list[Episode]) -> str:
        """Keep the best of one seed's tries that passes the filters. Return `kept`, or why even the best did not."""
        best = self._filter.best_of(tries)
        fate = self._fates[best.task] = self._filter.fault(best) or "kept"
        if fate == "kept":
            append_jsonl(self._out_dir / EPISODES, [to_record(best)])
        else:
            task = {"level": best.task.level, "seed": best.task.seed, "split": best.task.split}
            line = {"format_version": FORMAT_VERSION, **task, "why": fate, "error": best.error}
            append_jsonl(self._out_dir / DROPPED, [line])
        return fate

    def write_counts(self) -> dict[str, Any]:
        fates: dict[str, Counter[str]] = defaultdict(Counter)
        for task, fate in self._fates.items():
            fates[task.level][fate] += 1
        levels = {level: {"kept": counts.pop("kept", 0), "dropped": dict(counts)} for level, counts in fates.items()}
        counts = {"format_version": FORMAT_VERSION, "levels": levels}
        write_text(self._out_dir / COUNTS, json.dumps(counts, indent=2) + "\n")
        return levels


def levels_in(folder: Path) -> list[str]:
    return sorted(level for level, each in json.loads((folder / COUNTS).read_text())["levels"].items() if each["kept"])


def in_format(episode: Episode, prompt_format: PromptFormat) -> Episode:
    """Word each reply as the instructions ask. One that cannot be, or held no action, stays but is not trained on."""
    return replace(episode, turns=[replace(turn, reply=_reworded(turn, prompt_format)) for turn in episode.turns])


def _thought_in(reply: str) -> str:
    """What stands between `Thought:` and a line that begins with `Action:`."""
    label = _THOUGHT_LABEL.search(reply)
    if not label:
        return ""
    action = _ACTION_LABEL.search(reply, label.end())
    return reply[label.end() : action.start()].lstrip(" \n\t*").strip() if action else ""


def _reworded(turn: Turn, prompt_format: PromptFormat) -> Reply:
    settings = prompt_format.settings
    reply = turn.reply
    thought = _thought_in(reply.text)
    lacks_thought = settings.format == "thought" and not thought
    if not turn.readable or reply.cut_off or lacks_thought or len(turn.moves) > prompt_format.actions.max_actions:
        return Reply(reply.text, reply.cut_off, trained=False)
    if settings.thinking and (not prompt_format.tools or prompt_format.call_in(reply)):
        return Reply(reply.text, trained=reply.trained)
    commands = [move.command for move in turn.moves]
    return Reply(prompt_format.actions.rewrite(reply, commands, thought), trained=reply.trained)
