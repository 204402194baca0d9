"""The report's charts, as SVG."""

import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from minigrid_agentloop.episode.types import StopReason
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.report.arms import Arm
from minigrid_agentloop.evaluation.report.entries import Entry
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.evaluation.statistics import wilson_interval
from minigrid_agentloop.files import replacing

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name with dollar signs stays a name
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_MOST_POINTS = 100
_BASELINE_DASHES = {"random": "--", "bot": ":"}
_STOP_COLORS = dict(zip(StopReason, ("#2f9e6e", "#d9534f", "#e9a23b", "#8aa0b8", "#6f42c1"), strict=True))


def learning_curves(arms: list[Arm]) -> list[str]:
    """A chart for each fine-tuning, and for each level's title."""
    fine_tunings = [source for arm in arms if arm.command == "sft" for source in arm.sources if source.metrics]
    with matplotlib.rc_context(STYLE):
        charts = [svg(_loss_curve(source)) for source in fine_tunings]
        for (title, level), players in _games(arms).items():
            figure = Figure(figsize=(6.4, 3.6))
            axes = figure.subplots()
            _draw_baselines(axes, title, level, arms)
            _draw_learning(axes, title, level, players, with_training=True)
            charts.append(svg(figure))
        return charts


def save_figure(arms: list[Arm], path: Path) -> None:
    """For a paper: held-out success alone, with a panel for each level."""
    games = {
        game: players
        for game, players in _games(arms).items()
        if any(arm.series(f"val/{game[1]}/success") for _, arm in players)
    }
    if not games:
        raise ConfigError("--figure draws training runs' validations, and these folders hold none.")
    columns = min(3, len(games))
    rows = -(-len(games) // columns)
    with matplotlib.rc_context(STYLE | {"pdf.fonttype": 42}), replacing(path) as scratch:
        figure = Figure(figsize=(6 * columns, 3.6 * rows))
        for number, ((title, level), players) in enumerate(games.items(), start=1):
            axes = figure.add_subplot(rows, columns, number)
            _draw_baselines(axes, title, level, arms)
            _draw_learning(axes, title, level, players, with_training=False)
        figure.savefig(scratch, format=path.suffix[1:], dpi=200)


def color_of(number: int) -> Any:
    """Ten strong colours, and then their pale twins."""
    return matplotlib.colormaps["tab20"](2 * number % 20 + number // 10 % 2)


def label_of(name: str) -> str:
    return name[-50:].lstrip("_")  # matplotlib hides a label that begins with an underscore


def stop_reasons(entries: list[Entry]) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 0.9 + 0.36 * len(entries)))
        axes = figure.subplots()
        left = [0.0] * len(entries)
        for reason, color in _STOP_COLORS.items():
            shares = [entry.overall["stop_reasons"].get(reason, 0) / len(entry.plays) for entry in entries]
            axes.barh(range(len(entries)), shares, left=left, color=color, label=reason.replace("_", " "))
            left = [start + share for start, share in zip(left, shares, strict=True)]
        axes.set_yticks(range(len(entries)), [entry.name[-50:] for entry in entries])
        axes.invert_yaxis()
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside upper center", ncols=len(_STOP_COLORS))
        return svg(figure)


def success_by_attempt(entries: list[Entry]) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 3.6))
        axes = figure.subplots()
        for entry in entries:
            numbers = range(1, entry.attempts + 1)
            rates = entry.overall["success_by_attempt"]
            low, high = zip(*(wilson_interval(rate, entry.overall["tasks"]) for rate in rates), strict=True)
            (line,) = axes.plot(numbers, rates, "o-", label=label_of(entry.name))
            axes.fill_between(numbers, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        _label_success(axes, "Held-out success by attempt", "attempt")
        return svg(figure)


def _loss_curve(run: Source) -> Figure:
    figure = Figure(figsize=(6.4, 3.6))
    axes = figure.subplots()
    lines = [line for line in run.metrics if line.get("train/loss") is not None]
    stride = -(-len(lines) // _MOST_POINTS)
    stretches = [lines[start : start + stride] for start in range(0, len(lines), stride)]
    axes.plot(
        [each[-1]["step"] for each in stretches], [fmean(line["train/loss"] for line in each) for each in stretches]
    )
    axes.set(title=f"{run.name[-40:]}: fine-tuning", xlabel="step", ylabel="loss", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    return figure


def _games(arms: list[Arm]) -> dict[tuple[str, str], list[tuple[int, Arm]]]:
    """By title and level: the arms that played it, each with the number of its colour."""
    games = defaultdict(list)
    for number, arm in enumerate(each for each in arms if each.command == "train"):
        first = arm.sources[0]
        counts = [re.fullmatch(r"(?:train|val)/(.+)/episodes", key) for key in set().union(*first.metrics)]
        for level in {count[1] for count in counts if count}:
            games[first.title(level), level].append((number, arm))
    return dict(sorted(games.items()))


def _draw_baselines(axes: Any, title: str, level: str, arms: list[Arm]) -> None:
    """A level line for random play and for the bot, where one was evaluated under the curves' rules."""
    sources = [source for arm in arms for source in arm.sources if source.has_finished and source.title(level) == title]
    entries = [entry for source in sources for entry in source.entries if level in entry.levels]
    for kind, dashes in _BASELINE_DASHES.items():
        rates = [entry.levels[level]["success_rate"] for entry in entries if entry.kind == kind]
        if rates:
            axes.axhline(fmean(rates), color="#5b6470", linestyle=dashes, linewidth=1, label=kind)


def _draw_learning(axes: Any, title: str, level: str, players: list[tuple[int, Arm]], with_training: bool) -> None:
    for number, arm in players:
        color = color_of(number)
        is_alone = with_training and len(players) == 1
        training, held_out = (arm.series(f"{phase}/{level}/success") for phase in ("train", "val"))
        if training and with_training and (is_alone or not held_out):
            label = "training" if is_alone else f"{label_of(arm.name)}, training"
            axes.plot(_episodes(arm, training), [*map(fmean, training.values())], color=color, alpha=0.45, label=label)
        if held_out:
            label = "held-out" if is_alone else label_of(arm.name)
            episodes = _episodes(arm, held_out)
            bounds = _bands(arm, level)
            axes.plot(episodes, [*map(fmean, held_out.values())], "o-", color=color, markersize=3.5, label=label)
            axes.fill_between(episodes, *zip(*bounds, strict=True), color=color, alpha=0.13, linewidth=0)
    _label_success(axes, textwrap.fill(title[:210], 70), "training episodes")


def _episodes(arm: Arm, steps: Iterable[int]) -> list[float]:
    return [fmean(source.episodes_by_step[step] for source in arm.drawn) for step in steps]


def _bands(arm: Arm, level: str) -> list[tuple[float, float]]:
    """The range over training seeds or, where there is one, the interval over its held-out tasks."""
    first = arm.drawn[0]
    bounds = []
    played = first.series(f"val/{level}/episodes")
    for step, rates in arm.series(f"val/{level}/success").items():
        tasks = int(played[step]) // first.plays_of_a_seed  # the plays of one task are not independent
        bounds.append((min(rates), max(rates)) if len(rates) > 1 else wilson_interval(rates[0], tasks))
    return bounds


def _label_success(axes: Any, title: str, across: str) -> None:
    axes.set(title=title, xlabel=across, ylabel="success", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e8ebef")
    axes.legend(fontsize=8)


def svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
