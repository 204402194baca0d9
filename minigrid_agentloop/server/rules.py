"""What a person would have to be told of a level, beyond its mission and what the moves usually do.

A rule holds for every seed of its level, and says nothing of the layout.
"""

import gymnasium
from minigrid import envs
from minigrid.envs import babyai
from minigrid.envs.babyai.core.levelgen import LevelGen
from minigrid.envs.obstructedmaze import ObstructedMazeEnv
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.episode.actions import COMMANDS, MOVES
from minigrid_agentloop.episode.types import LevelRules
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server import balrog, hidden_key, put_next
from minigrid_agentloop.server.user_level import UserLevel

MAX_CHARACTERS = 2000
XLAND_RULES = LevelRules(
    "Hidden rules turn objects into others when you pick one up, walk up to one, or put two side by side.", MOVES
)
_WALKING = COMMANDS[:3]
_DONE_BESIDE = "To win, {} and say `done`. You lose by `done` anywhere else, and by `toggle`."
_FRAGILE_BOX = "Opening the box destroys it."
_BY_FAMILY = {
    envs.DynamicObstaclesEnv: (
        "`go forward` moves you one cell, but you lose if a ball or a wall is in front. "
        "The balls move at random at each step."
    ),
    envs.GoToDoorEnv: _DONE_BESIDE.format("stand directly beside the door"),
    envs.GoToObjectEnv: _DONE_BESIDE.format("leave the object where it is, stand directly beside it"),
    envs.MemoryEnv: (
        "You start with your back to the end of the hallway where the object to match lies. "
        "At the other end, stepping up to the object of its kind wins, and stepping up to the other loses."
    ),
    envs.FetchEnv: "Picking up any other object loses.",
    envs.PutNearEnv: (
        "Picking up any but the first object loses. You get one try at dropping it, which wins if it lands beside "
        "the second object, straight or diagonally."
    ),
    envs.RedBlueDoorEnv: "Opening the blue door while the red one is shut loses.",
    envs.LockedRoomEnv: "A room is named by the color of its door.",
    envs.UnlockPickupEnv: _FRAGILE_BOX,
    envs.BlockedUnlockPickupEnv: f"A ball that blocks a door can be carried away. {_FRAGILE_BOX}",
    babyai.KeyInBox: "The key lies in a box.",
    hidden_key.HiddenKey: "Opening or picking up either box ends the attempt.",
}
# A family, the argument that turns a rule on, and the rule.
_BY_ARGUMENT = [
    (ObstructedMazeEnv, "key_in_box", "Keys lie in boxes."),
    (ObstructedMazeEnv, "blocked", "A ball that blocks a door can be carried away."),
    (babyai.PickupDist, "debug", "Picking up any other object loses."),
    (babyai.OpenDoor, "debug", "Opening any other door loses."),
    (babyai.OpenDoorsOrder, "debug", "Opening any other door loses, and so does opening one out of turn."),
    (babyai.OpenTwoDoors, "strict", "Opening the second door before the first loses."),
]
FROM_THE_START = '"On your left" and the like tell where a thing was from where you began.'
NOT_DIAGONALLY = '"Next to" means side by side, and not diagonally.'
_PUT_NEXT = (babyai.PutNextLocal, babyai.PutNext, babyai.MoveTwoAcross, put_next.PutNext)


def rules_of(level: gymnasium.Env, with_skills: bool = False) -> LevelRules:
    env: MiniGridEnv = level.unwrapped
    commands = level.commands if isinstance(level, UserLevel) else COMMANDS[: env.action_space.n]
    if level is env and isinstance(env, envs.MemoryEnv):  # its `pickup` is `toggle`, and it has nothing to toggle
        commands = _WALKING
    text = _own_text(level)
    if text is None:
        sentences = _sentences(env)
        if not with_skills:  # their instructions and their controller see to these
            sentences += _mission_words(env)
        text = " ".join(sentences)
    return LevelRules(text, commands)


def _own_text(level: gymnasium.Env) -> str | None:
    if not level.has_wrapper_attr("level_rules"):
        return None
    text = level.get_wrapper_attr("level_rules")
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise ConfigError(f"A level's level_rules must be a str of at most {MAX_CHARACTERS:,} characters.")
    return text.strip()


def _sentences(env: MiniGridEnv) -> list[str]:
    sentences = [text for family, text in _BY_FAMILY.items() if isinstance(env, family)]
    for family, argument, text in _BY_ARGUMENT:
        if isinstance(env, family) and getattr(env, argument, False):
            sentences.append(text)
    return sentences


def _mission_words(env: MiniGridEnv) -> list[str]:
    """What BabyAI's missions mean by words that could be read otherwise."""
    if isinstance(env, balrog.BalrogLevel):  # the benchmark tells none
        return []
    is_generated = isinstance(env, LevelGen)
    sentences = []
    if (is_generated and env.locations) or (isinstance(env, babyai.OpenDoor) and env.select_by != "color"):
        sentences.append(FROM_THE_START)
    if (is_generated and "putnext" in env.action_kinds) or isinstance(env, _PUT_NEXT):
        sentences.append(NOT_DIAGONALLY)
    return sentences
