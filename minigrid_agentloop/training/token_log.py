"""What goes into groups.jsonl: episodes side by side as the trainer had them, with each token's advantage."""

from collections.abc import Iterator
from typing import Any

from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.training.batch import Batch
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.rollouts import Group

MAX_TOKENS = 20_000  # that are logged of one episode


class TokenLog:
    def __init__(self, batch: Batch, tokenizer: Any) -> None:
        self._batch = batch
        self._tokenizer = tokenizer
        self._samples = {id(sample.rollout): sample for sample in batch.samples}

    def lines(self, groups: list[Group], imitated: dict[str, list[Rollout]]) -> Iterator[dict[str, Any]]:
        """The first of our groups that was trained on, and each function's newest episode beside its source."""
        for sample in self._batch.samples:
            if sample.group and sample.group.job.is_ours:
                yield self._line(sample.group.rollouts)
                break
        played = [rollout for group in groups for rollout in group.finished]
        for name, rollouts in imitated.items():
            source = _source_of(rollouts[0].episode, played) if rollouts else None
            if source:
                yield self._line([source, rollouts[0]]) | {"imitation": name}

    def _line(self, rollouts: list[Rollout]) -> dict[str, Any]:
        episodes = []
        for rollout in rollouts:
            episode = rollout.episode
            sequences = self._sequences(rollout)
            facts = {"reward": episode.reward, "stop_reason": episode.stop_reason.value, "error": episode.error}
            episodes.append(facts | {"sequences": sequences, "left_out": len(rollout.sequences) - len(sequences)})
        task = rollouts[0].episode.task
        return {"level": task.level, "seed": task.seed, "episodes": episodes}

    def _sequences(self, rollout: Rollout) -> list[dict[str, Any]]:
        rows = [[0.0] * len(sequence.mask) for sequence in rollout.sequences]  # if its group was left out
        if sample := self._samples.get(id(rollout)):
            rows = self._batch.columns["advantages"][self._batch.rows[sample]].tolist()
        described: list[dict[str, Any]] = []
        total = 0
        for sequence, values in zip(rollout.sequences, rows, strict=True):
            ids = sequence.prompt_ids + sequence.response_ids
            total += len(ids)
            if total > MAX_TOKENS and described:
                break
            advantages: list[float | None] = [None] * len(sequence.prompt_ids)
            for is_trained, value in zip(sequence.mask, values, strict=False):
                advantages.append(round(value, 5) if is_trained else None)
            texts = self._tokenizer.batch_decode([[token] for token in ids])
            described.append({"ids": ids, "texts": texts, "advantages": advantages})
        return described


def _source_of(imitated: Episode, played: list[Rollout]) -> Rollout | None:
    """The episode on the same task that has most of its turns. A way may join those of several."""

    def turns(episode: Episode) -> set[str]:
        return {f"{turn.info} {[move.command for move in turn.moves]}" for turn in episode.turns}

    task = imitated.task
    alike = [each for each in played if (each.episode.task.level, each.episode.task.seed) == (task.level, task.seed)]
    return max(alike, key=lambda each: len(turns(each.episode) & turns(imitated)), default=None)
