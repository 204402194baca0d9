"""Playing an episode with verl's sampler, under its trainers or ours. A process has one runner for all its episodes."""

import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from minigrid_agentloop.client.bundled import BundledServer
from minigrid_agentloop.client.dialect import EVENTS
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import settings_of
from minigrid_agentloop.config.modes import is_ours
from minigrid_agentloop.config.requirements import has_critic, obstacle_to_splitting
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.sequences import TokenSequence, next_prompt_of, to_sequences
from minigrid_agentloop.episode.types import Episode, Task
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.policies.end_tokens import listed_end_ids
from minigrid_agentloop.rl.gae import needs_bootstrap
from minigrid_agentloop.sampler.loading import check_trains_on_pictures
from minigrid_agentloop.training.plugin.policy import VerlPolicy

_bundled_server = cache(BundledServer)  # it ends with this process, however that ends


@dataclass
class Rollout:
    """An episode, with what the trainer needs beside it. One that ended in an error has no sequences."""

    episode: Episode
    sequences: list[TokenSequence] = field(default_factory=list)
    next_prompt: TokenSequence | None = None  # that a critic bootstraps from
    versions: list[tuple[int, int]] = field(default_factory=list)  # for each reply: its oldest and newest weights
    scores: dict[str, float] = field(default_factory=dict)  # from another agent loop's reward function
    seconds: dict[str, float] = field(default_factory=dict)  # by what the episode was waiting for
    prompt_tokens: dict[str, int] = field(default_factory=dict)  # by vLLM's count: all, and those that it computed
    ended_at: float = field(default_factory=time.time)

    @property
    def trained_tokens(self) -> int:
        return sum(sum(sequence.mask) for sequence in self.sequences)

    def version_range(self, default: int) -> dict[str, int]:
        """Under verl's names."""
        versions = [version for pair in self.versions for version in pair] or [default]
        return {"min_global_steps": min(versions), "max_global_steps": max(versions)}


class EpisodeRunner:
    def __init__(self, config: Any, tokenizer: Any, processor: Any) -> None:
        self.settings = settings_of(config)
        env = self.settings.env
        if env.has_pictures and processor:
            check_trains_on_pictures(processor.config.model_type)
            tokenizer = processor
        url = env.url or _bundled_server(env.xland_file, env.levels_file).url()
        self.server = EnvServer(url, env, is_bundled=not env.url, was_up=is_ours(config))  # its launch checked
        self.rules = Rules.from_settings(self.settings, tokenizer, listed_end_ids(config.actor_rollout_ref.model.path))
        rollout = config.actor_rollout_ref.rollout
        # Seeds cost vLLM time, but without them full_determinism would make a group's rollouts identical.
        self._is_seeded = rollout.name == "cpu" or rollout.full_determinism
        self._sampling = {"detokenize": False} if rollout.name == "vllm" else {}  # it would decode every prompt
        self._bootstraps = is_ours(config) and has_critic(config)
        self._obstacle_to_splitting = obstacle_to_splitting(config)

    async def play(
        self,
        task: Task,
        sampler: Any,
        sampling: dict[str, Any],
        step: int,
        number: int,
        rules: Rules | None = None,
        notebook: str = "",
    ) -> Rollout:
        """`number` is the episode's place in its group."""
        rules = rules or self.rules
        began = time.perf_counter()
        seed = f"{self.settings.seed}/{step}/{task}/{number}" if self._is_seeded else None
        policy = VerlPolicy(sampler, rules.prompt_format, sampling | self._sampling, seed)
        extras = [EVENTS] if self.settings.imitation.active and task.split == "train" else []
        with self.server.environment(*extras) as env:
            episode = await play(task, env, policy, rules, notebook)
        seconds = {"generation": policy.seconds, "environment": env.seconds_answering, "queue": env.seconds_queueing}
        seconds["own"] = time.perf_counter() - began - sum(seconds.values())
        return Rollout(episode, versions=policy.weight_versions, seconds=seconds, prompt_tokens=policy.prompt_tokens)

    def add_sequences(self, rollout: Rollout, is_trained: bool = True) -> None:
        rollout.sequences = to_sequences(rollout.episode, self.rules.prompt_format)
        if is_trained and self._obstacle_to_splitting and len(rollout.sequences) > 1:
            raise RunError(self._obstacle_to_splitting)
        if self._bootstraps and needs_bootstrap(rollout.episode, self.settings):
            rollout.next_prompt = next_prompt_of(rollout.episode, self.rules.prompt_format)


def task_of(extra_info: dict[str, Any]) -> Task:
    return Task(extra_info["level"], int(extra_info["seed"]), extra_info["split"])
