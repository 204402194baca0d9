"""Validation groups, described as verl's own reports want them."""

from typing import Any

from minigrid_agentloop.training.rollouts import Group


def transcripts(groups: list[Group]) -> dict[str, Any]:
    """For verl's table of samples."""
    finished = [episode for group in groups if group.job.is_ours for episode in group.episodes if not episode.error]
    return {
        "inputs": [episode.mission for episode in finished],
        "outputs": [
            "\n\n".join(f"{turn.observation}\n> {turn.reply.text}" for turn in each.turns) for each in finished
        ],
        "scores": [episode.reward for episode in finished],
    }


def scores(groups: list[Group]) -> dict[str, Any]:
    """For verl's `val-core` and `val-aux` metrics."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    names = {name for rollout in rollouts for name in rollout.scores}
    columns = {name: [each.scores.get(name) for each in rollouts] for name in sorted(names)}
    columns["acc"] = [each.scores.get("acc", float(each.episode.success)) for each in rollouts]
    columns["reward"] = [each.episode.reward for each in rollouts]
    return {
        "data_sources": [each.episode.task.level for each in rollouts],
        "sample_uids": [number for number, group in enumerate(groups) for _ in group.rollouts],
        "reward_extra_infos_dict": columns,
        "sample_turns": [len(each.episode.turns) for each in rollouts if not each.episode.error],
    }
