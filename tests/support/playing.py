"""Settings, policies and a stand-in game for tests of single episodes."""

from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.types import Observation, Reply, Task
from minigrid_agentloop.policies.random import RandomPolicy

TASK = Task("GoToObj", 1)


def make_settings(**sections):
    """The defaults, with sections changed as in `make_settings(context={"max_turns": 2})`."""
    return Settings().with_values(dict(flatten(sections)))


def make_rules(tokenizer=None, **sections):
    return Rules.from_settings(make_settings(**sections), tokenizer)


class Scripted:
    """Gives its replies in turn, then the last one for ever, and keeps the prompts."""

    def __init__(self, *replies):
        self.replies = [Reply(reply) if isinstance(reply, str) else reply for reply in replies]
        self.prompts = []

    async def reply(self, prompt):
        self.prompts.append(prompt)
        return self.replies[min(len(self.prompts), len(self.replies)) - 1]


class Slides:
    """A game that shows given texts in turn, whatever is done, and is won after the last."""

    def __init__(self, texts, mission="see them all"):
        self.texts, self.mission, self.commands = texts, mission, []

    async def reset(self, task, variant, *extras):
        self.commands = []
        return Observation(self.texts[0], self.mission, max_steps=len(self.texts))

    async def step(self, command):
        self.commands.append(command)
        if len(self.commands) >= len(self.texts):
            return Observation("The end.", self.mission, reward=1.0, done=True)
        return Observation(self.texts[len(self.commands)], self.mission)

    async def confirm(self):
        pass


async def play_on(server, task, rules, policy=None, notebook=""):
    with server.environment() as env:
        return await play(task, env, policy or RandomPolicy(rules.prompt_format, 0), rules, notebook)
