"""Frames and pictures for a logged episode. Logs hold none: the server plays the seed and the moves again."""

from dataclasses import replace

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.types import Episode, Observation, Reply, Turn
from minigrid_agentloop.errors import EpisodeError, one_line

FRAME = "frame"  # both the reset argument that asks for it and the observation field that holds it
_MOST_SHOWN = 8


def exchanges(episode: Episode) -> list[tuple[int, Turn]]:
    """The turns of all attempts, each with its attempt's index. A rewrite of the notebook is a turn with no move."""
    return [(index, turn) for index, attempt in enumerate(episode.attempts) for turn in _exchanges(attempt)]


def likeliest(reply: Reply) -> str:
    """Under constrained choice, a line for each of the likeliest actions."""
    ranked = sorted((reply.probabilities or {}).items(), key=lambda pair: -pair[1])
    return "\n".join(f"{share:6.1%}  {one_line(action, 60)}" for action, share in ranked[:_MOST_SHOWN])


async def frames_of(server: EnvServer, episode: Episode, limit: int | None = None) -> list[Observation] | None:
    """The observation before each exchange and after the last, with its frame; or nothing, unless all are as logged."""
    if FRAME not in (await server.wake()).offers:
        return None
    frames: list[Observation] = []
    try:
        with server.environment(FRAME) as env:
            for attempt in episode.attempts:
                seen = await env.reset(attempt.task, attempt.variant)
                for number, turn in enumerate(_exchanges(attempt)):
                    if not seen.fields[FRAME] or seen.mission != attempt.mission or not _began_in(turn, seen):
                        return None
                    is_rewrite = number == len(attempt.turns)
                    frames.append(replace(seen, picture=None) if is_rewrite else seen)
                    if limit is not None and len(frames) > limit:
                        return frames
                    for move in turn.moves:
                        seen = await env.step(move.command)
    except EpisodeError:
        return None
    return [*frames, replace(seen, picture=None)] if frames else None  # the policy was not shown the last


def _began_in(turn: Turn, seen: Observation) -> bool:
    """By the state where that was logged, since the turn may have been shown in another view."""
    if turn.state:
        return turn.state == seen.state_hash
    is_rewrite = turn.readable and not turn.moves
    return is_rewrite or seen.text.strip() in turn.observation


def _exchanges(attempt: Episode) -> list[Turn]:
    rewrite = attempt.rewrite
    return attempt.turns + ([Turn(rewrite.request, rewrite.reply, readable=True, moves=())] if rewrite else [])
