"""Rewards: a weighted sum of named parts. A part gives a number for each turn, or one that counts at the last turn."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from minigrid_agentloop.config.hooks import Hook, is_list
from minigrid_agentloop.config.settings import RewardSettings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError, suggest

Part = Callable[[Episode], list[float]]


def success(episode: Episode) -> list[float]:
    return _at_the_last_turn(float(episode.success), episode)


def level(episode: Episode) -> list[float]:
    """What the environment paid."""
    return [sum(move.reward for move in turn.moves) for turn in episode.turns]


def invalid_actions(episode: Episode) -> list[float]:
    """Minus their share of the turns, so that a long episode cannot pile up more penalty than a success is worth."""
    return [-(not turn.readable) / len(episode.turns) for turn in episode.turns]


def wasted_moves(episode: Episode) -> list[float]:
    """Minus their share of the moves."""
    moves = len(episode.moves) or 1
    return [-sum(move.wasted for move in turn.moves) / moves for turn in episode.turns]


PENALTIES: dict[str, Part] = {"format": invalid_actions, "wasted": wasted_moves}
BUILT_IN: dict[str, Part] = {"success": success, "level": level, **PENALTIES}


class Reward:
    def __init__(self, settings: RewardSettings) -> None:
        self._weights = settings.weights
        self._parts = dict(BUILT_IN)
        for name, path in settings.functions.items():
            self._parts[name] = _users_part(Hook(f"reward.functions.{name}", path))
        _check_weights(self._weights, self._parts)

    def score(self, episode: Episode) -> None:
        """Fill in the rewards of the episode and of its turns."""
        by_turn = {name: part(episode) for name, part in self._parts.items()}
        # Else rounding would tell apart two episodes with the same parts at other turns.
        episode.reward_parts = {name: round(float(sum(values)), 14) for name, values in by_turn.items()}
        episode.reward = sum(self._weights[name] * value for name, value in episode.reward_parts.items())
        for index, turn in enumerate(episode.turns):
            reward = sum(self._weights[name] * values[index] for name, values in by_turn.items())
            episode.turns[index] = replace(turn, reward=reward)


def _users_part(hook: Hook) -> Part:
    def part(episode: Episode) -> list[float]:
        given = hook(episode, episode.task)
        if not is_list(given):
            return _at_the_last_turn(hook.number(given, episode.task), episode)
        values = hook.items(given, len(episode.turns), "turn", episode.task)
        return [hook.number(value, episode.task) for value in values]

    return part


def _at_the_last_turn(value: float, episode: Episode) -> list[float]:
    return [0.0] * (len(episode.turns) - 1) + [value]


def _check_weights(weights: Mapping[str, float], parts: Mapping[str, Part]) -> None:
    without_part = sorted(weights.keys() - parts.keys())
    if without_part:
        name = without_part[0]
        raise ConfigError(
            f"minigrid.reward.weights.{name} weighs nothing: the parts are {', '.join(parts)}.{suggest(name, parts)}"
        )
    without_weight = sorted(parts.keys() - weights.keys())
    if without_weight:
        name = without_weight[0]
        raise ConfigError(f"The reward part {name} has no weight. Add +minigrid.reward.weights.{name}=1.0.")
