"""The counts and means of some episodes. The console, the metrics, `summary.json` and the report all show these."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from minigrid_agentloop.episode.types import Episode, StopReason

Figures = dict[str, Any]  # under their names in summary.json
_NOTABLE_CUT_OFF = 0.05


@dataclass(frozen=True, slots=True)
class Score:
    """What the figures need of an episode. It is small, so that a long log need not be held."""

    level: str
    seed: int
    layout: str | None
    stop_reason: StopReason
    error: str | None
    reward: float | None
    attempts_won: tuple[bool, ...]
    turns: int
    steps: int
    invalid_share: float | None
    cut_off_share: float | None
    bot_steps: int | None
    prompt_tokens: int | None
    reply_tokens: int | None

    @classmethod
    def of(cls, episode: Episode, counts: Mapping[str, Any] | None = None) -> Self:
        """`counts` are those that `eval` logs beside an episode."""
        counts = counts or {}
        turns = [turn for attempt in episode.attempts for turn in attempt.turns]
        return cls(
            episode.task.level,
            episode.task.seed,
            episode.attempts[0].layout,
            episode.stop_reason,
            episode.error,
            episode.reward,
            attempts_won=tuple(episode.success_at(number) for number in range(1, len(episode.attempts) + 1)),
            turns=len(episode.turns),
            steps=episode.steps,
            invalid_share=mean_of_known(not turn.readable for turn in turns),
            cut_off_share=mean_of_known(turn.reply.cut_off for turn in turns),
            bot_steps=counts.get("bot_steps"),
            prompt_tokens=counts.get("prompt_tokens"),
            reply_tokens=counts.get("reply_tokens"),
        )

    @property
    def task(self) -> tuple[str, int]:
        return self.level, self.seed

    @property
    def success(self) -> bool:
        return self.attempts_won[-1]


def measure(scores: Collection[Score], attempts: int) -> Figures:
    """Errors count against the success rate, so that an outage cannot raise it. The means leave them out."""
    finished = [score for score in scores if not score.error]
    won = [score for score in finished if score.success]
    return {
        "episodes": len(scores),
        "successes": len(won),
        "errors": len(scores) - len(finished),
        "success_rate": len(won) / len(scores),
        "success_by_attempt": [fmean(each.attempts_won[:k][-1] for each in scores) for k in range(1, attempts + 1)],
        "reward": mean_of_known(score.reward for score in finished),
        "turns": mean_of_known(score.turns for score in finished),
        "steps": mean_of_known(score.steps for score in won),
        "bot_steps": mean_of_known(score.bot_steps for score in won),
        "unreadable": mean_of_known(score.invalid_share for score in finished),
        "cut_off": mean_of_known(score.cut_off_share for score in finished),
        "prompt_tokens": mean_of_known(score.prompt_tokens for score in finished),
        "reply_tokens": mean_of_known(score.reply_tokens for score in finished),
        "stop_reasons": dict(Counter(score.stop_reason.value for score in scores)),
    }


def cut_off_note(share: float | None) -> str:
    """Such a score says more of the reply budget than of the policy, so this stands beside it wherever it is shown."""
    return f"{share:.0%} of replies cut off" if share and share >= _NOTABLE_CUT_OFF else ""


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
