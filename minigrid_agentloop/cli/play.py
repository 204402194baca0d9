"""One episode on the screen, played by a person, by `eval`'s policy, or from a log."""

import asyncio
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from signal import SIGINT, default_int_handler, signal

from rich.console import Console

from minigrid_agentloop.cli.screens import Screen, printable, save_gif, show
from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.notebooks import copy_for
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.tools import call_for, write_call
from minigrid_agentloop.episode.types import Episode, Observation, Policy, Prompt, Reply, Task
from minigrid_agentloop.errors import ConfigError, EpisodeError, RunError, one_line
from minigrid_agentloop.evaluation.held_out import held_out_tasks
from minigrid_agentloop.evaluation.players import load_for_play, names_a_policy, open_policy
from minigrid_agentloop.evaluation.replay import FRAME, exchanges, frames_of, likeliest
from minigrid_agentloop.evaluation.setup import Player, choose_player, notebooks_for
from minigrid_agentloop.launcher.console import say
from minigrid_agentloop.policies.bot import ADVICE
from minigrid_agentloop.rl.scores import counted
from minigrid_agentloop.server.frames import Frame
from minigrid_agentloop.storage.inheritance import settings_from
from minigrid_agentloop.storage.run_folder import find_log, read_run

_KEYS = dict(zip("adwpxto", COMMANDS, strict=True))
_QUIT = "You quit."


class Viewer:
    """A policy that shows each prompt, and then asks another policy or, without one, the keyboard."""

    def __init__(self, policy: Policy | None, types_calls: bool = False, has_keys: bool = True) -> None:
        self._policy = policy
        self._types_calls = types_calls
        self._keys = _KEYS if has_keys else {}
        self._console = Console(highlight=False)
        self.screens: list[Screen] = []

    async def reply(self, prompt: Prompt) -> Reply:
        if not prompt.turn:
            self._console.print(printable(prompt.messages[0]["content"]), style="dim", end="\n\n")
        seen = prompt.observation
        picture = None if prompt.rewrite_budget else seen.picture
        self.show(Screen(seen.fields.get(FRAME), seen.mission, prompt.text, picture=picture))
        if self._policy:
            reply = await self._policy.reply(prompt)
            self.show_reply(reply)
            return reply
        line = _read_line("> ")
        typed = self._keys.get(line, line)
        self.screens[-1].reply = f"> {typed}"
        is_command = self._types_calls and not prompt.rewrite_budget and "{" not in typed
        return Reply(write_call(call_for(typed)) if is_command else typed)

    def show(self, screen: Screen) -> None:
        self.screens.append(screen)
        show(self._console, screen)

    def show_reply(self, reply: Reply) -> None:
        self.screens[-1].reply = f"> {reply.text}"
        if reply.probabilities:
            self._console.print(printable(likeliest(reply)), style="dim")
        self._console.print(printable(f"> {reply.text}"), style="green")
        if sys.stdin.isatty():
            _read_line("(Enter goes on, q quits) ")

    def show_ending(self, episode: Episode, frame: Frame | None) -> None:
        ending = f"{episode.stop_reason.replace('_', ' ')} after {counted(len(episode.turns), 'turn')}"
        outcome = episode.error or f"{ending}, reward {episode.reward:.3f}"
        self.show(Screen(frame, episode.mission, episode.final_observation, outcome))
        self._console.print(printable(outcome), style="bold")


def run(options: Namespace) -> None:
    config, settings = load_for_play(options.overrides, say)
    logged = None
    if settings.play.log:
        logged, settings = _read_logged(config, settings)
    with server_url(settings.env) as url:
        if logged:
            viewer = asyncio.run(_replay(url(), settings, logged))
        else:
            viewer = asyncio.run(_play(url(), settings, config))
    if settings.play.gif and viewer.screens:
        save_gif(Path(settings.play.gif).expanduser(), viewer.screens)
        say(f"Saved {settings.play.gif}")


async def _play(url: str, settings: Settings, config: Config) -> Viewer:
    by_policy = names_a_policy(config, settings)
    extras = [FRAME]
    if by_policy and settings.eval.policy == "bot":
        extras.append(ADVICE)
    async with EnvServer(url, settings.env) as server, AsyncExitStack() as stack:
        player = Player("you", "person")
        policy = None
        rules = Rules.from_settings(settings)
        if by_policy:
            player = choose_player(settings, config)
            policy, rules = await stack.enter_async_context(open_policy(player, settings, say))
        elif settings.env.actions == "skills" or settings.prompt.parser:
            say("Type a reply as the model would, or q to quit.\n")
        else:
            say(f"Type a reply as the model would, or one of: {', '.join(map(' = '.join, _KEYS.items()))}, q = quit.\n")
        task = await _choose_task(server, settings, player)
        viewer = Viewer(policy, types_calls=settings.prompt.format == "tool", has_keys=not settings.prompt.parser)
        notebook = copy_for(task, notebooks_for(player, settings))
        env = stack.enter_context(server.environment(*extras))
        episode = await play(task, env, viewer, rules.with_limits(timeout=None), notebook)
        if episode.error and episode.error != _QUIT:
            raise RunError(episode.error)
        viewer.show_ending(episode, env.last_seen.fields.get(FRAME))
    return viewer


async def _choose_task(server: EnvServer, settings: Settings, player: Player) -> Task:
    if settings.play.seed is not None:
        return Task(settings.levels[0], settings.play.seed)
    held_out = await held_out_tasks(server, settings.with_values({"eval.episodes": 1}), player, settings.levels[0])
    return held_out.starts[0].task


async def _replay(url: str, settings: Settings, episode: Episode) -> Viewer:
    async with EnvServer(url, settings.env) as server:
        drawn = await frames_of(server, episode)
    turns = exchanges(episode)
    *before, last = drawn or [Observation("")] * (len(turns) + 1)
    viewer = Viewer(None)
    task = f"{one_line(episode.task.level)}, seed {episode.task.seed}"
    shown = None
    with suppress(EpisodeError):
        for (index, turn), seen in zip(turns, before, strict=True):
            mission = episode.attempts[index].mission
            if index != shown:
                attempt = f", attempt {index + 1}" if episode.earlier else ""
                say(f"{task}{attempt}. Mission: {one_line(mission)}\n")
                shown = index
            viewer.show(Screen(seen.fields.get(FRAME), mission, turn.observation, picture=seen.picture))
            viewer.show_reply(turn.reply)
        viewer.show_ending(episode, last.fields.get(FRAME))
    return viewer


def _read_logged(config: Config, settings: Settings) -> tuple[Episode, Settings]:
    """The last logged episode that fits the given level and seed, with the settings that it was played under."""
    path = find_log(str(settings.play.log), "minigrid.play.log")
    levels = settings.levels if config.was_given("minigrid.levels") else None
    last = None
    for _, episode in read_log(path):
        if settings.play.seed in (None, episode.task.seed) and (levels is None or episode.task.level in levels):
            last = episode
    if last is None:
        raise ConfigError(f"{path} holds no episode of that level and seed.")
    run = read_run(path.parent)
    if not run:
        return last, settings
    run["minigrid"]["prompt"] |= {"observation": None, "parser": None}  # a replay shows the logged text and moves
    return last, settings_from(config, run, say)


def _read_line(prompt: str) -> str:
    handler = signal(SIGINT, default_int_handler)  # asyncio's own would wait for the line first
    try:
        line = input(prompt).strip()
    except EOFError:
        line = "q"
    finally:
        signal(SIGINT, handler)
    if line == "q":
        raise EpisodeError(_QUIT)
    return line
