from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from minigrid_agentloop.cli.arguments import THRESHOLD
from minigrid_agentloop.errors import ConfigError, MinigridError
from minigrid_agentloop.evaluation.report.arms import group_into_arms
from minigrid_agentloop.evaluation.report.sources import find_results, read_sources
from minigrid_agentloop.evaluation.report.table import WRITERS, make_table
from minigrid_agentloop.files import write_text
from minigrid_agentloop.launcher.console import say

REPORT = "report.html"
_HEADING = b"<h1>minigrid-agentloop report</h1>"


def run(options: Namespace) -> None:
    _check_ending("--table", options.table, WRITERS)
    _check_ending("--figure", options.figure, (".pdf", ".png", ".svg"))
    if options.watch:
        _watch(options)
        return
    path = options.output or (options.folders[0] / REPORT if len(options.folders) == 1 else Path(REPORT))
    if not options.output:
        _check_is_ours(path)
    folders = [folder for folder in options.folders if find_results(folder) or not folder.exists()] or options.folders
    for folder in options.folders:
        if folder not in folders:
            say(f"Passed over {folder}, which holds no results.")
    from minigrid_agentloop.evaluation.report import page, plots  # they import matplotlib, which is slow

    sources = read_sources(folders)
    if options.table:
        table = make_table(group_into_arms(sources), options.threshold)
        if not table.rows:
            raise ConfigError("--table needs a run or an evaluation that has finished. Resume one first.")
        if table.left_out:
            say(f"Warning: the table leaves out what is unfinished: {', '.join(table.left_out)}.")
        write_text(options.table, WRITERS[options.table.suffix](table))
    if options.figure:
        plots.save_figure(group_into_arms(sources), options.figure)
    write_text(path, page.render(sources, options.threshold))
    for written in filter(None, (options.table, options.figure, path)):
        say(str(written.resolve()))


def leave_report(out_dir: Path, *others: Path) -> None:
    """The results are safe by now, so a report that cannot be made is no reason to fail."""
    from minigrid_agentloop.evaluation.report import page

    try:
        _check_is_ours(out_dir / REPORT)
        write_text(out_dir / REPORT, page.render(read_sources([out_dir, *others]), THRESHOLD))
    except (MinigridError, OSError) as error:
        say(f"Warning: no report was written. {error}")
    else:
        say(f"Report: {out_dir / REPORT}")


def _watch(options: Namespace) -> None:
    if options.output or options.table or options.figure:
        raise ConfigError("--watch writes no file. Leave out --output, --table and --figure.")
    from minigrid_agentloop.evaluation.report.watch import awaited, make_server

    with make_server(options.folders, options.threshold, options.port) as server:
        say(f"Serving the report on http://127.0.0.1:{server.server_port}")
        for notice in awaited(options.folders):
            say(notice)
        server.serve_forever()


def _check_is_ours(path: Path) -> None:
    if path.exists() and _HEADING not in path.read_bytes():
        raise ConfigError(f"{path} is not a report of ours, and would be lost. Choose a file with `report --output`.")


def _check_ending(flag: str, path: Path | None, endings: Collection[str]) -> None:
    if path and path.suffix not in endings:
        raise ConfigError(f"{flag} takes its format from the file's ending. Use one of {', '.join(endings)}.")
