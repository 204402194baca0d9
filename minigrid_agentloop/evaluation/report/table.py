"""Policies by levels, with the training seed as the unit, and that table as CSV, Markdown or LaTeX."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from minigrid_agentloop.evaluation.report.arms import Arm
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.evaluation.statistics import interval_over_seeds
from minigrid_agentloop.evaluation.summary import caveats
from minigrid_agentloop.rl.scores import Figures, counted, mean_of_known

_LATEX = {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "#$%&_{}"}
_CSV_COLUMNS = (
    *("policy", "level", "seeds", "success", "low", "high", "errors"),
    *("threshold", "seeds_reaching", "episodes_to_threshold", "k", "pass_at_k", "cut_off", "caveats"),
)


@dataclass(frozen=True)
class Final:
    """One seed's result on one level."""

    figures: Figures
    was_trained: bool = False
    episodes_to_threshold: float | None = None


@dataclass(frozen=True)
class Cell:
    finals: list[Final]

    def each(self, name: str) -> list[Any]:
        return [final.figures[name] for final in self.finals]

    @property
    def mean(self) -> float:
        return fmean(self.each("success_rate"))

    @property
    def interval(self) -> tuple[float, float]:
        return interval_over_seeds(self.each("success_rate"), min(self.each("tasks")))

    @property
    def errors(self) -> int:
        return sum(self.each("errors"))

    @property
    def cut_off(self) -> float | None:
        return mean_of_known(self.each("cut_off"))

    @property
    def caveats(self) -> list[str]:
        """Those of the seed that met the most trained layouts, with the mean share of replies that were cut off."""
        worst = max((final.figures for final in self.finals), key=lambda figures: figures.get("seen_layouts") or 0)
        return caveats(worst | {"cut_off": self.cut_off})

    @property
    def best_of_samples(self) -> tuple[int, float] | None:
        """The largest k above 1 for which every seed has pass@k, and the mean of that."""
        passes = self.each("pass_at_k")
        k = max(int(k) for k in passes[0] if all(k in each for each in passes))
        return (k, fmean(each[str(k)] for each in passes)) if k > 1 else None

    @property
    def reached(self) -> list[float]:
        return [final.episodes_to_threshold for final in self.finals if final.episodes_to_threshold is not None]

    @property
    def mean_episodes(self) -> float | None:
        """A mean over only the seeds that got there would flatter the arm."""
        return fmean(self.reached) if len(self.reached) == len(self.finals) else None


@dataclass(frozen=True)
class Table:
    threshold: float
    rows: list[tuple[str, int, dict[str, Cell]]]  # a policy, its seeds, and its cells by the level's title
    left_out: list[str]  # the runs that have not finished

    def texts(self) -> list[list[str]]:
        """With the heading first."""
        columns: list[tuple[str, str, Callable[[Cell], str]]] = []
        for title in dict.fromkeys(title for *_, cells in self.rows for title in cells):
            columns.append((title, title, _success))
            if any(cells[title].finals[0].was_trained for *_, cells in self.rows if title in cells):
                columns.append((f"Episodes to {self.threshold:.0%}", title, _episodes))
        lines = [["Policy", "Seeds", *(heading for heading, *_ in columns)]]
        for name, seeds, cells in self.rows:
            lines.append(
                [name, str(seeds), *(show(cells[title]) if title in cells else "" for _, title, show in columns)]
            )
        return lines


def make_table(arms: list[Arm], threshold: float) -> Table:
    table = Table(threshold, [], [])
    for arm in (each for each in arms if each.command in ("train", "eval")):
        finished = [source for source in arm.sources if source.has_finished]
        table.left_out.extend(source.name for source in arm.sources if not source.has_finished)
        by_title = defaultdict(list)
        for source in finished:
            for level, final in _finals(source, threshold).items():
                by_title[source.title(level)].append(final)
        cells = {title: Cell(finals) for title, finals in by_title.items() if len(finals) == len(finished)}
        if cells:
            table.rows.append((arm.name, len(finished), cells))
    return table


def as_csv(table: Table) -> str:
    """A line for each policy and level, with plain numbers."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for name, seeds, cells in table.rows:
        for title, cell in cells.items():
            low, high = cell.interval
            line: dict[str, Any] = {"success": cell.mean, "low": low, "high": high, "cut_off": cell.cut_off}
            if cell.best_of_samples:
                line["k"], line["pass_at_k"] = cell.best_of_samples
            line = {column: round(number, 6) for column, number in line.items() if number is not None}
            line |= {"policy": _no_formula(name), "level": _no_formula(title), "seeds": seeds, "errors": cell.errors}
            line["caveats"] = ", ".join(cell.caveats)
            if cell.finals[0].was_trained:
                line["threshold"] = table.threshold
                line["seeds_reaching"] = len(cell.reached)
                line["episodes_to_threshold"] = cell.mean_episodes
            writer.writerow(line)
    return text.getvalue()


def as_markdown(table: Table) -> str:
    heading, *rows = [
        [re.sub(r"[\\`*_\[\]<>|&~$!:@#]", r"\\\g<0>", _one_line(text)) for text in row] for row in table.texts()
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])


def as_latex(table: Table) -> str:
    """It needs the booktabs package."""
    texts = table.texts()
    heading, *rows = [
        " & ".join(_one_line(text).translate(str.maketrans(_LATEX)) for text in row) + r" \\" for row in texts
    ]
    opening = rf"\begin{{tabular}}{{l{'r' * (len(texts[0]) - 1)}}}"
    return "\n".join([opening, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


WRITERS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}


def _finals(source: Source, threshold: float) -> dict[str, Final]:
    if not source.entries or (source.metrics and "val/success" not in source.metrics[-1]):
        return {}
    finals = {}
    for level, figures in source.entries[-1].levels.items():
        step = next((step for step, rate in source.series(f"val/{level}/success").items() if rate >= threshold), -1)
        finals[level] = Final(figures, bool(source.metrics), source.episodes_by_step.get(step))
    return finals


def _success(cell: Cell) -> str:
    low, high = cell.interval
    parts = [f"{100 * cell.mean:.1f} ({100 * low:.1f} to {100 * high:.1f})"]
    if cell.best_of_samples:
        k, rate = cell.best_of_samples
        parts.append(f"pass@{k} {100 * rate:.1f}")
    if cell.errors:
        parts.append(f"with {counted(cell.errors, 'error')}")
    return ", ".join(parts + cell.caveats)


def _episodes(cell: Cell) -> str:
    if not cell.finals[0].was_trained:
        return ""
    if cell.mean_episodes is None:
        return f"reached by {len(cell.reached)} of {len(cell.finals)}"
    return f"{cell.mean_episodes:,.0f}"


def _no_formula(text: str) -> str:
    return re.sub(r"^(?=[=+@-])", "'", _one_line(text))


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()
