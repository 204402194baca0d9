"""What a step logs about its episodes. docs/metrics.md explains each name."""

from collections import Counter, defaultdict
from statistics import fmean

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode, StopReason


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
        summary = _summarise(episodes)
        if zero_advantage:
            summary["no_signal_groups"] = fmean(zero_advantage[number] for number in numbers)
        if settings.attempts.count > 1:
            for attempt in range(1, settings.attempts.count + 1):
                summary[f"success_at_attempt_{attempt}"] = fmean(episode.success_at(attempt) for episode in episodes)
        metrics |= {f"{prefix}/{name}": value for name, value in summary.items()}
    return metrics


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
    finished = [episode for group in groups for episode in group if episode.error is None]
    reward = fmean(each.reward or 0.0 for each in finished)
    turns = fmean(len(each.turns) for each in finished)
    return {
        "critic/score/mean": reward,
        "critic/rewards/mean": reward,
        "training/num_turns/mean": turns,
        "num_turns/mean": turns,
    }


def _summarise(episodes: list[Episode]) -> dict[str, float]:
    finished = [episode for episode in episodes if episode.error is None]
    summary = {
        "episodes": len(episodes),
        "errors": len(episodes) - len(finished),
        "success": fmean(episode.success for episode in episodes),
    }
    summary |= {f"stop/{reason}": fmean(e.stop_reason is reason for e in episodes) for reason in StopReason}
    if finished:
        summary |= {
            "reward": fmean(episode.reward or 0.0 for episode in finished),
            "turns": fmean(len(episode.turns) for episode in finished),
            "unreadable": fmean(fmean(not turn.readable for turn in episode.turns) for episode in finished),
            "cut_off": fmean(fmean(turn.reply.cut_off for turn in episode.turns) for episode in finished),
        }
        summary |= {
            f"reward/{name}": fmean(e.reward_parts[name] for e in finished) for name in finished[0].reward_parts
        }
    return summary
