"""What a step logs about its episodes. docs/metrics.md explains each name."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode, StopReason
from minigrid_agentloop.rl.scores import Score, measure


def level_metrics(
    phase: str, groups: list[list[Episode]], settings: Settings, zero_advantage: list[bool] | None = None
) -> dict[str, float]:
    """`zero_advantage` says of each training group whether all its advantages are 0."""
    members = {phase: list(range(len(groups)))} if groups else {}
    for number, group in enumerate(groups):
        members.setdefault(f"{phase}/{group[0].task.level}", []).append(number)
    metrics: dict[str, float] = {}
    for prefix, numbers in members.items():
        episodes = [episode for number in numbers for episode in groups[number]]
        summary = _summarise(episodes, settings.attempts.count)
        if zero_advantage:
            summary["no_signal_groups"] = fmean(zero_advantage[number] for number in numbers)
        metrics |= {f"{prefix}/{name}": value for name, value in summary.items()}
    return metrics


def has_reached_its_target(metrics: Mapping[str, Any], settings: Settings) -> bool:
    """Whether these metrics hold a validation in which each level did as well as `minigrid.stop_at` asks."""
    rates = [
        metrics[name] for name in metrics if re.fullmatch("val/[^/]+/success", name) and name != "val/stop/success"
    ]
    return settings.stop_at is not None and bool(rates) and min(rates) >= settings.stop_at


def final_step(planned: int, logged: Sequence[Mapping[str, Any]], settings: Settings) -> int:
    """The step at which a run with these lines of metrics ends. The validation before training never ends it."""
    if logged and logged[-1]["step"] and has_reached_its_target(logged[-1], settings):
        return min(logged[-1]["step"], planned)
    return planned


def source_metrics(phase: str, episodes: list[Episode], reported: list[dict[str, float]]) -> dict[str, float]:
    """For other agent loops, by data source. `reported` holds the numbers that the reward function gave for each."""
    values: dict[str, list[float]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for episode, numbers in zip(episodes, reported, strict=True):
        prefix = f"{phase}/{episode.task.level}"
        counts.update({f"{prefix}/episodes": 1, f"{prefix}/errors": int(bool(episode.error))})
        values[f"{prefix}/success"].append(episode.success)
        if episode.reward is not None:
            values[f"{prefix}/reward"].append(episode.reward)
        for name, number in numbers.items():
            values[f"{prefix}/reward/{name}"].append(number)
    return {**counts, **{name: fmean(each) for name, each in values.items()}}


def per_episode_means(groups: list[list[Episode]]) -> dict[str, float]:
    """The values for those of verl's means that describe an episode rather than a sequence."""
    figures = measure([Score.of(episode) for group in groups for episode in group], attempts=1)
    return {
        "critic/score/mean": figures["reward"],
        "critic/rewards/mean": figures["reward"],
        "training/num_turns/mean": figures["turns"],
        "num_turns/mean": figures["turns"],
    }


def _summarise(episodes: list[Episode], attempts: int) -> dict[str, float]:
    figures = measure([Score.of(episode) for episode in episodes], attempts)
    summary = {"success": figures["success_rate"]}
    for name in ("episodes", "errors", "reward", "turns", "unreadable", "cut_off"):
        if figures[name] is not None:
            summary[name] = figures[name]
    for reason in StopReason:
        summary[f"stop/{reason}"] = figures["stop_reasons"].get(reason, 0) / len(episodes)
    if attempts > 1:
        for attempt, rate in enumerate(figures["success_by_attempt"], start=1):
            summary[f"success_at_attempt_{attempt}"] = rate
    finished = [episode for episode in episodes if not episode.error]
    for part in finished[0].reward_parts if finished else ():
        summary[f"reward/{part}"] = fmean(episode.reward_parts[part] for episode in finished)
    return summary
