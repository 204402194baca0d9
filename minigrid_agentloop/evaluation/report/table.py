"""Policies by levels, with the training seed as the unit, and that table as CSV, Markdown or LaTeX."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from minigrid_agentloop.evaluation.report.arms import Arm
from minigrid_agentloop.evaluation.report.sources import Source, title_of
from minigrid_agentloop.evaluation.statistics import seed_interval

_LATEX = {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "#$%&_{}"}


@dataclass(frozen=True)
class Final:
    """One seed's result on one level."""

    success: float
    errors: int
    was_trained: bool = False
    episodes_to_threshold: float | None = None


@dataclass(frozen=True)
class Cell:
    finals: list[Final]

    @property
    def mean(self) -> float:
        return fmean(final.success for final in self.finals)

    @property
    def interval(self) -> tuple[float, float] | None:
        return seed_interval([final.success for final in self.finals])

    @property
    def errors(self) -> int:
        return sum(final.errors for final in self.finals)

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
                by_title[title_of(level, source.settings)].append(final)
        cells = {title: Cell(finals) for title, finals in by_title.items() if len(finals) == len(finished)}
        if cells:
            table.rows.append((arm.name, len(finished), cells))
    return table


def as_csv(table: Table) -> str:
    """A line for each policy and level, with plain numbers."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        [
            "policy",
            "level",
            "seeds",
            "success",
            "low",
            "high",
            "errors",
            "threshold",
            "seeds_reaching",
            "episodes_to_threshold",
        ]
    )
    for name, seeds, cells in table.rows:
        for title, cell in cells.items():
            names = [re.sub(r"^(?=[=+@-])", "'", _one_line(each)) for each in (name, title)]  # or they are formulas
            interval = [round(end, 6) for end in cell.interval] if cell.interval else ["", ""]
            rates = [round(cell.mean, 6), *interval]
            reaching = (
                [table.threshold, len(cell.reached), cell.mean_episodes] if cell.finals[0].was_trained else [""] * 3
            )
            writer.writerow([*names, seeds, *rates, cell.errors, *reaching])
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
    for level, outcomes in source.entries[-1].outcomes.items():
        success = fmean(each.success for each in outcomes.values())
        errors = sum(each.error for each in outcomes.values())
        step = next((step for step, rate in source.series(f"val/{level}/success").items() if rate >= threshold), -1)
        finals[level] = Final(success, errors, bool(source.metrics), source.episodes_by_step.get(step))
    return finals


def _success(cell: Cell) -> str:
    text = f"{100 * cell.mean:.1f}"
    if cell.interval:
        text += " ({:.1f} to {:.1f})".format(*(100 * bound for bound in cell.interval))
    return f"{text}, with {cell.errors} errors" if cell.errors else text


def _episodes(cell: Cell) -> str:
    if not cell.finals[0].was_trained:
        return ""
    if cell.mean_episodes is None:
        return f"reached by {len(cell.reached)} of {len(cell.finals)}"
    return f"{cell.mean_episodes:,.0f}"


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()
