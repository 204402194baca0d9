"""Playing a policy over held-out seeds, and keeping each episode as soon as it ends."""

import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minigrid_agentloop.client import probe
from minigrid_agentloop.client.errors import Refused
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.notebooks import Texts, copy_for
from minigrid_agentloop.data.splits import first_start
from minigrid_agentloop.data.workers import Draw, episodes_at_once, work_through
from minigrid_agentloop.episode.notebook import fit
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.episode.types import Episode, Policy, Prompt, Reply, Task
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.evaluation.held_out import HeldOut, held_out_tasks
from minigrid_agentloop.evaluation.plan import write_plan
from minigrid_agentloop.evaluation.setup import Player, notebooks_for
from minigrid_agentloop.evaluation.summary import summarise
from minigrid_agentloop.files import append_jsonl, rewriting_jsonl, write_text
from minigrid_agentloop.policies.bot import ADVICE, BotPolicy
from minigrid_agentloop.rl.scores import Score
from minigrid_agentloop.storage.identity import Run
from minigrid_agentloop.storage.run_folder import (
    EPISODES,
    SUMMARY,
    check_same_run,
    claim,
    describe_settings,
    holds_results,
    note_download,
    note_refused,
    read_run,
)

Play = tuple[Task, int]  # a task, and which of its samples


def describe_evaluation(settings: Settings, player: Player, out_dir: Path) -> Run:
    name = f"{player.name}, memory blanked" if settings.memory.blank else player.name
    if settings.env.blank_pictures:
        name += ", pictures blanked"
    notebooks = notebooks_for(player, settings)
    texts = [notebooks[each] for each in sorted(notebooks)]
    return describe_play("eval", settings, replace(player, name=name), out_dir) | {"notebooks": texts}


def describe_play(command: str, settings: Settings, player: Player, out_dir: Path) -> Run:
    digests = player.digests(is_served=settings.eval.policy == "openai")
    return describe_settings(command, settings, out_dir, player=player.describe(), digests=digests)


async def evaluate_player(
    url: str,
    settings: Settings,
    player: Player,
    opened: AbstractAsyncContextManager[tuple[Policy, Rules]],
    out_dir: Path,
    say: Callable[[str], None],
) -> tuple[list[Score], dict[str, Any]]:
    """Return the episodes' scores and their summary. The policy is opened only if `out_dir` still lacks an episode."""
    described = describe_evaluation(settings, player, out_dir)
    stored = read_run(out_dir) if holds_results(out_dir) else None
    described["split_by_hash"] = not stored or stored.get("split_by_hash", False)  # an older one keeps its tasks
    check_same_run(out_dir, described)
    async with EnvServer(url, settings.env) as server:
        await server.wake(on_wait=lambda cause: say(f"Waiting for {server.address}: {cause}"))
        await _check_server(server, settings, say)
        held_out = {}
        for level in settings.levels:
            held_out[level] = await held_out_tasks(server, settings, player, level, described["split_by_hash"])
        tasks = [start.task for each in held_out.values() for start in each.starts]
        with claim(out_dir, described):
            write_plan(out_dir, tasks, settings.eval.samples)
            evaluation = Evaluation(server, settings, out_dir, notebooks_for(player, settings))
            missing = len(evaluation.missing(tasks))
            name = described["player"]["name"]
            say(f"{name}: {missing} of {len(tasks) * settings.eval.samples} episodes to play, into {out_dir}")
            if missing:
                async with opened as (policy, rules):
                    if settings.eval.policy != "openai":
                        note_download(out_dir, described)
                    await evaluation.play(tasks, policy, rules)
            return evaluation.scores(tasks), evaluation.write_summary(tasks, held_out)


async def _check_server(server: EnvServer, settings: Settings, say: Callable[[str], None]) -> None:
    findings = [await probe.check_levels(server, settings.levels)]
    findings.append(await probe.check_seeds(server, settings.levels[0], settings.prompt.example_commands))
    for finding in findings:
        if finding.startswith("warning"):
            say(f"W{finding[1:]}.")
    await probe.check_variants(server, settings.attempts)
    await check_bot(server, settings)


async def check_bot(server: EnvServer, settings: Settings) -> None:
    if settings.eval.policy != "bot":
        return
    if ADVICE not in (await server.wake()).offers:
        raise ConfigError("This server has no bot. Unset minigrid.env.url to use the bundled one.")
    for level in settings.levels:
        start = await first_start(server, level)
        with server.environment(ADVICE) as env:
            try:
                await env.reset(start.task)
            except Refused as error:
                raise ConfigError(error.said) from None


@dataclass
class Evaluation:
    server: EnvServer
    settings: Settings
    out_dir: Path
    notebooks: Texts

    def __post_init__(self) -> None:
        self._path = self.out_dir / EPISODES
        # The yardstick is the same for skills, and for any way of reading and replying.
        single_moves = self.settings.with_values(
            {"env.actions": "primitive", "prompt.parser": None, "prompt.observation": None}
        )
        plain = Rules.from_settings(single_moves).with_limits(max_turns=None)  # the bot makes one move a turn
        self._bot_rules = replace(plain, attempts=plain.attempts.model_copy(update={"count": 1}))
        self._scores: dict[Play, Score] = {}
        with rewriting_jsonl(self._path) as keep:
            for record, episode in read_log(self._path) if self._path.exists() else ():
                if not episode.error:  # errors are played again
                    keep(record)
                    self._scores[episode.task, record.get("rollout", 0)] = Score.of(episode, record)

    def missing(self, tasks: list[Task]) -> list[Play]:
        return [each for each in self._plays(tasks) if each not in self._scores]

    async def play(self, tasks: list[Task], policy: Policy, rules: Rules) -> None:
        notebooks = {
            name: fit(text, rules.memory, rules.prompt_format.count_tokens) for name, text in self.notebooks.items()
        }
        for name in (name for name, text in notebooks.items() if text.split() != self.notebooks[name].split()):
            tqdm.write(f"Warning: {name} is over minigrid.memory's limits, and is cut at a line's end.")

        noted: set[str] = set()

        async def play_and_keep(job: Play) -> str | None:
            task, sample = job
            episode, counts = await self._play_one(task, sample, policy, rules, notebooks)
            refused: set[str] = getattr(policy, "refused", set()) - noted
            if refused:
                note_refused(self.out_dir, refused)
                noted.update(refused)
            append_jsonl(self._path, [to_record(episode) | counts | ({"rollout": sample} if sample else {})])
            self._scores[job] = Score.of(episode, counts)
            return episode.error

        missing = self.missing(tasks)
        at_once = episodes_at_once(policy, self.settings.eval.concurrency)
        await work_through(missing, play_and_keep, at_once, len(self._plays(tasks)) - len(missing))

    def scores(self, tasks: list[Task]) -> list[Score]:
        return [self._scores[each] for each in self._plays(tasks)]

    def write_summary(self, tasks: list[Task], held_out: dict[str, HeldOut]) -> dict[str, Any]:
        seen_layouts = {level: each.seen for level, each in held_out.items()}
        summary = summarise(self.scores(tasks), self.settings.attempts.count, seen_layouts)
        for level, each in held_out.items():
            summary["levels"][level]["is_split"] = each.is_split
        used = (read_run(self.out_dir) or {}).get("used")
        if used:
            summary["used"] = used
        write_text(self.out_dir / SUMMARY, json.dumps(summary, indent=2) + "\n")
        return summary

    def _plays(self, tasks: list[Task]) -> list[Play]:
        return list(product(tasks, range(self.settings.eval.samples)))

    async def _play_one(
        self, task: Task, sample: int, policy: Policy, rules: Rules, notebooks: Texts
    ) -> tuple[Episode, dict[str, Any]]:
        is_bot = isinstance(policy, BotPolicy)
        meter = _TokenMeter(Draw(policy, sample))
        asked_for = [ADVICE] if is_bot else []
        with self.server.environment(*asked_for) as env:
            episode = await play(task, env, meter, rules, copy_for(task, notebooks))
        by_bot = episode if is_bot and self.settings.env.actions == "primitive" else None
        if not by_bot and episode.success and not episode.variant:
            by_bot = await self._play_bot(task)
        bot_steps = by_bot.steps if by_bot and by_bot.success else None
        return episode, {"bot_steps": bot_steps, **meter.counts}

    async def _play_bot(self, task: Task) -> Episode | None:
        if ADVICE not in (await self.server.wake()).offers:
            return None
        # A yardstick is not worth the episode.
        with self.server.environment(ADVICE, plain=True) as env, suppress(RunError):
            return await play(task, env, BotPolicy(self._bot_rules.prompt_format), self._bot_rules)
        return None


class _TokenMeter:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.counts: dict[str, int] = {}
        self._is_complete = True

    async def reply(self, prompt: Prompt) -> Reply:
        reply = await self._policy.reply(prompt)
        usage = reply.usage if reply.token_ids is None else (len(prompt.token_ids), len(reply.token_ids))
        if usage is None:  # a sum over some of the turns would pass for the whole
            self.counts = {}
            self._is_complete = False
        elif self._is_complete:
            for name, count in zip(("prompt_tokens", "reply_tokens"), usage, strict=True):
                self.counts[name] = self.counts.get(name, 0) + count
        return reply
