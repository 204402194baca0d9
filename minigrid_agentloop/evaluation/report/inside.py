"""Charts of what goes on inside training runs. Lines are means over an arm's seeds, and bands their range."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from minigrid_agentloop.evaluation.report.arms import Arm
from minigrid_agentloop.evaluation.report.plots import STYLE, color_of, label_of, svg

_SIZE = (4.2, 2.7)
_MOST_POINTS = 200
_MOST_ARMS_WITH_SHARES = 4
_CHARTS = {
    "train/reward": "Reward",
    "train/reward/success": "Reward part: success",  # the run's other parts follow this one
    "train/turns": "Turns in an episode",
    "train/unreadable": "Invalid actions",
    "train/cut_off": "Replies that were cut off",
    "train/no_signal_groups": "Zero-advantage groups",
    "actor/entropy": "Entropy",
    "actor/ppo_kl": "KL within an update",
    "actor/kl_loss": "KL to the reference model",
    "actor/grad_norm": "Gradient norm",
    "train/logprob_gap": "Log-prob gap",
    "critic/vf_explained_var": "Variance that the critic explains",
}
_SHARES = ("train/unreadable", "train/cut_off", "train/no_signal_groups")
_PHASES = {
    "rollout": ("gen",),
    "log-probs and values": ("old_log_prob", "ref", "values", "adv"),
    "update": ("update_actor", "update_critic"),
    "weight sync": ("update_weights",),
    "validation": ("testing",),
    "saving": ("save_checkpoint",),
}


def inside_charts(arms: list[Arm]) -> list[str]:
    trained = [arm for arm in arms if arm.command == "train"]
    if not any(arm.series("train/reward") for arm in trained):
        return []
    with matplotlib.rc_context(STYLE | {"font.size": 9}):
        figures = [
            _chart(key, title, trained) for key, title in _titles(trained) if any(arm.series(key) for arm in trained)
        ]
        mixed = [arm for arm in trained if len(_keys(arm, "curriculum/", "/share")) > 1]
        figures += [*map(_curriculum, mixed[:_MOST_ARMS_WITH_SHARES]), _time_spent(trained)]
        return [svg(figure) for figure in figures]


def legend(arms: list[Arm]) -> list[tuple[str, str]]:
    """Each arm's name and colour, said once for all the charts."""
    trained = [arm for arm in arms if arm.command == "train"]
    return [(arm.name, matplotlib.colors.to_hex(color_of(number))) for number, arm in enumerate(trained)]


def _titles(arms: list[Arm]) -> Iterator[tuple[str, str]]:
    for key, title in _CHARTS.items():
        yield key, title
        if key == "train/reward/success":
            for part in dict.fromkeys(each for arm in arms for each in _keys(arm, "train/reward/") if each != key):
                yield part, f"Reward part: {part.removeprefix('train/reward/')[:30]}"


def _keys(arm: Arm, start: str, end: str = "") -> list[str]:
    lines = arm.drawn[0].metrics
    return list(dict.fromkeys(key for line in lines for key in line if key.startswith(start) and key.endswith(end)))


def _chart(key: str, title: str, arms: list[Arm]) -> Figure:
    figure, axes = _axes(title)
    for number, arm in enumerate(arms):
        steps, by_seed = _thinned(arm.series(key))
        axes.plot(steps, [*map(fmean, by_seed)], color=color_of(number), linewidth=1.2)
        if len(arm.drawn) > 1:
            axes.fill_between(
                steps, [*map(min, by_seed)], [*map(max, by_seed)], color=color_of(number), alpha=0.15, linewidth=0
            )
    if key in _SHARES:
        axes.set_ylim(0, max(0.05, axes.get_ylim()[1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _thinned(series: dict[int, list[float]]) -> tuple[list[int], list[list[float]]]:
    """A long run is drawn as means over stretches of steps."""
    steps = list(series)
    stride = max(1, -(-len(series) // _MOST_POINTS))
    stretches = [steps[start : start + stride] for start in range(0, len(steps), stride)]
    means = [[*map(fmean, zip(*(series[step] for step in each), strict=True))] for each in stretches]
    return [each[-1] for each in stretches], means


def _curriculum(arm: Arm) -> Figure:
    figure, axes = _axes(f"Curriculum of {arm.name[-30:]}")
    for number, key in enumerate(_keys(arm, "curriculum/", "/share")):
        steps, by_seed = _thinned(arm.series(key))
        level = key.removeprefix("curriculum/").removesuffix("/share")
        axes.plot(steps, [*map(fmean, by_seed)], color=color_of(number), label=label_of(level))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(fontsize=7, ncols=2)
    return figure


def _time_spent(arms: list[Arm]) -> Figure:
    figure = Figure(figsize=(_SIZE[0], max(_SIZE[1], 1.3 + 0.22 * len(arms))))
    axes = figure.subplots()
    left = [0.0] * len(arms)
    for phase, timers in _PHASES.items():
        seconds = [fmean(_seconds_a_step(source.metrics, timers) for source in arm.drawn) for arm in arms]
        axes.barh(range(len(arms)), seconds, left=left, label=phase)
        left = [start + own for start, own in zip(left, seconds, strict=True)]
    axes.set_yticks(range(len(arms)), [arm.name[-20:] for arm in arms], fontsize=7)
    axes.invert_yaxis()
    axes.set(title="Where the time goes", xlabel="seconds a step")
    figure.legend(loc="outside lower center", ncols=3, fontsize=7)
    return figure


def _seconds_a_step(metrics: list[dict[str, Any]], timers: tuple[str, ...]) -> float:
    steps = [line for line in metrics if line["step"]]
    return sum(line.get(f"timing_s/{timer}") or 0 for line in steps for timer in timers) / max(1, len(steps))


def _axes(title: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=_SIZE)
    axes = figure.subplots()
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e8ebef")
    return figure, axes
