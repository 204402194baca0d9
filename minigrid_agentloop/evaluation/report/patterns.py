"""Known ways in which a run fails to learn, each with what to try."""

from collections.abc import Iterator
from statistics import fmean

from minigrid_agentloop.evaluation.report.sources import Source

RECENT_STEPS = 5


def patterns_in(source: Source) -> Iterator[str]:
    def recent(key: str) -> float:
        return fmean(list(source.series(key).values())[-RECENT_STEPS:] or [0])

    if len(source.series("train/reward")) < RECENT_STEPS:
        return
    if not recent("train/success"):
        yield (
            f"No training episode succeeded in the last {RECENT_STEPS} steps. Learn from the failures with "
            "minigrid.imitation.weights, start from demonstrations, or raise minigrid.episode.train_max_turns."
        )
    elif recent("train/no_signal_groups") > 0.9 and recent("train/success") < 0.9:
        yield (
            f"{recent('train/no_signal_groups'):.0%} of the groups have zero advantage, and so teach nothing. Raise "
            "the temperature or the group's size, or set minigrid.max_refills."
        )
    if recent("train/cut_off") > 0.2:
        yield f"{recent('train/cut_off'):.0%} of the replies are cut off. Raise minigrid.prompt.max_reply_tokens."
    elif recent("train/unreadable") > 0.2:
        yield (
            f"{recent('train/unreadable'):.0%} of the replies are invalid actions. Read some below, and then change "
            "the instructions or set minigrid.prompt.constrained=true."
        )
    last = source.entries[-1] if any(source.series("val/success")) and source.entries else None
    if last and last.actions and last.overall["success_rate"] < 0.5:
        ((action, uses),) = last.actions.most_common(1)
        if uses > 0.9 * last.actions.total():
            yield (
                f'The policy has collapsed to one action: "{action}" is {uses / last.actions.total():.0%} of the last '
                "validation's moves. Early in a run that passes. If it stays, lower the learning rate or raise "
                "minigrid.reward.weights.wasted."
            )
