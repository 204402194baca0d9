"""An evaluation's figures with their intervals, as `summary.json` and as the table that `eval` prints."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

from minigrid_agentloop.errors import one_line
from minigrid_agentloop.evaluation.statistics import paired_difference, pass_at_k, wilson_interval
from minigrid_agentloop.rl.scores import Figures, Score, counted, cut_off_note, measure

FORMAT_VERSION = 1


def figures_of(scores: Collection[Score], attempts: int) -> Figures:
    figures = measure(scores, attempts)
    plays = Counter(score.task for score in scores)
    wins = Counter(score.task for score in scores if score.success)
    layouts = {score.layout for score in scores}  # older logs and other servers have none
    samples = min(plays.values())
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return figures | {
        "tasks": len(plays),
        "layouts": None if None in layouts else len(layouts),
        "ci95": list(wilson_interval(figures["success_rate"], len(plays))),
        "pass_at_k": {str(k): fmean(pass_at_k(plays[task], wins[task], k) for task in plays) for k in ks},
    }


def caveats(figures: Figures) -> list[str]:
    """What stands beside a level's score wherever it is shown, since the number alone would mislead."""
    found = [cut_off_note(figures["cut_off"])]
    if figures.get("is_split") is False:
        found.append("level not split")
    elif figures["layouts"] and figures["layouts"] < figures["tasks"] / 2:
        found.append(f"only {counted(figures['layouts'], 'layout')}")
    if figures.get("seen_layouts"):
        found.append(f"{counted(figures['seen_layouts'], 'task')} with a trained layout")
    return list(filter(None, found))


def summarise(scores: list[Score], attempts: int, seen_layouts: dict[str, int | None]) -> dict[str, Any]:
    levels = {}
    for level, seen in seen_layouts.items():
        own = [score for score in scores if score.level == level]
        levels[level] = figures_of(own, attempts) | {"seen_layouts": seen}
    all_seen = None if None in seen_layouts.values() else sum(filter(None, seen_layouts.values()))
    return {
        "format_version": FORMAT_VERSION,
        "levels": levels,
        "overall": figures_of(scores, attempts) | {"seen_layouts": all_seen},
        "first_error": next((score.error for score in scores if score.error), None),
    }


def rates_by_task(scores: Iterable[Score]) -> dict[tuple[str, int], float]:
    """For pairing, which leaves errors out."""
    successes = defaultdict(list)
    for score in scores:
        if not score.error:
            successes[score.task].append(score.success)
    return {task: fmean(each) for task, each in successes.items()}


def compare(ours: dict[tuple[str, int], float], theirs: dict[tuple[str, int], float]) -> tuple[str, int]:
    """Return the paired difference in words, and 1 or -1 where its interval leaves out zero."""
    pairs = [(rate, theirs[task]) for task, rate in ours.items() if task in theirs]
    if not pairs:
        return "not paired: no seed that both finished", 0
    gain, low, high = (100 * each for each in paired_difference(pairs))
    text = f"{gain:+.1f} points ({low:+.1f} to {high:+.1f}) on {counted(len(pairs), 'shared seed')}"
    return text, (low > 0) - (high < 0)


def format_gain(with_memory: list[Score], blanked: list[Score]) -> str:
    text, _ = compare(rates_by_task(with_memory), rates_by_task(blanked))
    return f"With memory, against without: {text}."


def format_table(summary: dict[str, Any]) -> str:
    table = [
        ["level", "episodes", "errors", "success", "95% interval", "reward", "steps", "bot's", "invalid", "tokens"]
    ]
    table += [_cells(level, figures) for level, figures in summary["levels"].items()]
    if len(summary["levels"]) > 1:
        table.append(_cells("all", summary["overall"]))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]) for cells in table]
    for level, figures in summary["levels"].items():
        if found := caveats(figures):
            lines.append(f"{one_line(level, 40)}: {', '.join(found)}.")
        if len(figures["pass_at_k"]) > 1:
            passes = (f"pass@{k} {rate:.1%}" for k, rate in figures["pass_at_k"].items())
            lines.append(f"{one_line(level, 40)}: {', '.join(passes)}")
    rates = summary["overall"]["success_by_attempt"]
    if len(rates) > 1:
        lines.append(f"Success by attempt: {', '.join(f'{rate:.1%}' for rate in rates)}")
    if any(cut_off_note(figures["cut_off"]) for figures in summary["levels"].values()):
        lines.append("Replies ran out of tokens. Raise minigrid.prompt.max_reply_tokens.")
    if any(figures.get("is_split") is False for figures in summary["levels"].values()):
        lines.append("A level with too few known layouts is not split, so its splits may share layouts.")
    for key in summary.get("used", {}):
        lines.append(f"The endpoint refused minigrid.{key}, so these episodes were played without it.")
    return "\n".join(lines)


def _cells(name: str, figures: Figures) -> list[str]:
    low, high = figures["ci95"]
    cells = [one_line(name, 40), str(figures["episodes"]), str(figures["errors"])]
    cells += [f"{figures['success_rate']:.1%}", f"{low:.1%} to {high:.1%}"]
    for key, spec in {"reward": ".3f", "steps": ".1f", "bot_steps": ".1f", "unreadable": ".1%"}.items():
        cells.append("-" if figures[key] is None else format(figures[key], spec))
    has_tokens = figures["reply_tokens"] is not None
    return [*cells, f"{figures['prompt_tokens']:.0f} in, {figures['reply_tokens']:.0f} out" if has_tokens else "-"]
