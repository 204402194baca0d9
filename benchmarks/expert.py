"""Prints the expert's wins on the classic levels, within each level's own cap, and what is known of each loss.

python -m benchmarks.expert [--skills] [--seeds N] [LEVEL...]

By default it plays 100 seeds of each level in `classic`, and 20 of each other MiniGrid level.
"""

import argparse
import time
from collections import deque

from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.game import GridGame
from minigrid_agentloop.server.levels import SUITES, find_level, level_ids, start_level
from minigrid_agentloop.server.skills.game import SkillGame
from minigrid_agentloop.server.skills.seen_map import Cell, ahead_of, neighbours
from minigrid_agentloop.server.view import pose_of

NO_CAP = 10_000


def play(level: str, seed: int, with_skills: bool, cap: int | None = None) -> tuple[GridGame, float]:
    """The game at its end, and the CPU seconds that the advice took."""
    game = (SkillGame if with_skills else GridGame)(level, seed, cap, with_advice=True, variant=0)
    seconds = 0.0
    has_ended = False
    while not has_ended:
        began = time.process_time()
        command, _ = game.advice()
        seconds += time.process_time() - began
        has_ended = command is None or any(game.step(command)[1:])
    return game, seconds


def open_cells(env: MiniGridEnv) -> set[Cell]:
    """Every cell that could be reached if all keys could be held at once, and nothing else lay in the way."""
    keys: set[str] = set()
    while True:
        known = len(keys)
        cells = [pose_of(env)[:2]]
        for here in cells:
            for cell in neighbours(here):
                thing = env.grid.get(*cell)
                is_barred = thing and thing.type == "door" and thing.is_locked and thing.color not in keys
                if cell in cells or is_barred or (thing and thing.type in ("wall", "lava")):
                    continue
                cells.append(cell)
                keys |= {each.color for each in (thing, thing and thing.contains) if each and each.type == "key"}
        if len(keys) == known:
            return set(cells)


def fewest_moves(env: MiniGridEnv, cells: set[Cell]) -> int | None:
    """A lower bound for a player who sees everything: the walk to the goal, or to the thing to pick up."""
    queue = deque([(pose_of(env), 1)])
    queued = {pose_of(env)}
    while queue:
        pose, moves = queue.popleft()
        x, y, direction = pose
        ahead = ahead_of(pose)
        thing = env.grid.get(*ahead)
        if thing and (thing.type == "goal" or thing is getattr(env, "obj", None)):
            return moves
        for after in ((x, y, (direction - 1) % 4), (x, y, (direction + 1) % 4), (*ahead, direction)):
            if after[:2] in cells and after not in queued:
                queued.add(after)
                queue.append((after, moves + 1))
    return None


def judge_loss(level: str, seed: int, with_skills: bool) -> tuple[bool, str]:
    """Whether no player could win the seed, and what is known of it."""
    env = start_level(level, seed).unwrapped
    uncapped, _ = play(level, seed, with_skills, NO_CAP)
    outcome = f"won in {uncapped.steps} with no cap" if uncapped.goal_reached else "lost"
    if "goal" not in env.mission and not hasattr(env, "obj"):
        return False, outcome
    fewest = fewest_moves(env, open_cells(env))
    if fewest is None:
        return True, "no way leads there"
    return fewest > env.max_steps, f"{outcome}, and the shortest way has {fewest}"


def row(level: str, seeds: int, with_skills: bool) -> str:
    played = [play(level, seed, with_skills) for seed in range(seeds)]
    won = [game.steps for game, _ in played if game.goal_reached]
    losses = {seed: judge_loss(level, seed, with_skills) for seed in range(seeds) if not played[seed][0].goal_reached}
    winnable = seeds - sum(is_hopeless for is_hopeless, _ in losses.values())
    moves = f"{sum(won) / len(won):.0f} / {max(won)}" if won else ""
    microseconds = 1e6 * sum(seconds for _, seconds in played) / sum(game.steps for game, _ in played)
    notes = "; ".join(f"{seed}: {note}" for seed, (_, note) in losses.items())
    return f"{len(won)} of {winnable} | {moves} | {played[0][0].max_steps} | {microseconds:.0f} | {notes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("levels", nargs="*", metavar="LEVEL")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--skills", action="store_true")
    options = parser.parse_args()
    classic = SUITES["classic"]
    every = [name for name, level_id in level_ids().items() if level_id.startswith("MiniGrid-")]

    print("| Level | Wins | Moves, mean / most | Cap | µs a move | Seeds lost |\n" + "| --- " * 6 + "|")
    for level in dict.fromkeys(map(find_level, options.levels or classic + every)):
        seeds = options.seeds or (100 if level in classic else 20)
        try:
            print(f"| {level} | {row(level, seeds, options.skills)} |", flush=True)
        except ConfigError as error:
            print(f"| {level} | | | | | {error} |", flush=True)


if __name__ == "__main__":
    main()
