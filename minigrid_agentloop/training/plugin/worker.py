"""verl builds an agent loop for each episode. This is what all the episodes of one worker process have in common."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

from minigrid_agentloop.client import probe
from minigrid_agentloop.client.bundled import BundledServer
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import settings_of
from minigrid_agentloop.config.modes import is_ours, mode_of
from minigrid_agentloop.config.requirements import has_critic, obstacle_to_splitting, problems
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.policies.end_tokens import listed_end_ids
from minigrid_agentloop.sampler.loading import check_trains_on_pictures

_bundled_server = cache(BundledServer)  # it ends with this process, however that ends


class Worker:
    def __init__(self, config: Any, tokenizer: Any, processor: Any) -> None:
        self.config, self.settings = config, settings_of(config)
        self.has_our_trainer = is_ours(config)
        found = [] if self.has_our_trainer else list(problems(config, self.settings))
        if found:
            raise ConfigError(" ".join(found))
        env, rollout = self.settings.env, config.actor_rollout_ref.rollout
        if env.has_pictures and processor:
            check_trains_on_pictures(processor.config.model_type)
            tokenizer = processor
        url = env.url or _bundled_server(env.xland_file, env.levels_file).url()
        self.server = EnvServer(url, env, is_bundled=not env.url, was_up=self.has_our_trainer)  # its launch checked
        self.rules = Rules.from_settings(self.settings, tokenizer, listed_end_ids(config.actor_rollout_ref.model.path))
        # Seeds cost vLLM time, but without them full_determinism would make a group's rollouts identical.
        self.is_seeded = rollout.name == "cpu" or rollout.full_determinism
        self.sampling = {"detokenize": False} if rollout.name == "vllm" else {}  # it would decode every prompt
        self.bootstraps = self.has_our_trainer and has_critic(config)
        self.obstacle_to_splitting = obstacle_to_splitting(config)
        self.queue_is_saved = not self.has_our_trainer and mode_of(config) != "sync"
        self.failure: Exception | None = None  # which is to end the run
        self._slots: dict[int, asyncio.Semaphore] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}

    def admission(self, open_episodes: int | None) -> AbstractAsyncContextManager[None]:
        """Episodes start in the order of their arrival, so those of a group find their prompt in the cache."""
        if open_episodes is None:
            return nullcontext()
        return self._slots.setdefault(open_episodes, asyncio.Semaphore(open_episodes))

    async def check_level(self, level: str) -> None:
        """What the launcher would have checked, once for each level."""
        if level not in self._probes:
            self._probes[level] = asyncio.create_task(self._probe(level))
        await asyncio.shield(self._probes[level])

    async def _probe(self, level: str) -> None:
        if "levels" in self.config.get("minigrid", {}):
            from minigrid_agentloop.data.levels import level_names  # imports the environments

            if level not in level_names(self.settings):
                raise ConfigError(
                    f"The data files hold {level}, which is not in minigrid.levels. Under verl's trainer the files "
                    "choose the levels: make them with `minigrid-agentloop prepare`, and leave the key out here."
                )
        if self.settings.env.url:
            await probe.check_levels(self.server, [level])
            await probe.check_seeds(self.server, level, self.settings.prompt.example_actions)


@lru_cache(maxsize=1)
def _slot(tokenizer: Any, event_loop: asyncio.AbstractEventLoop) -> list[Worker]:
    return []


def worker_for(config: Any, tokenizer: Any, processor: Any = None) -> Worker:
    slot = _slot(tokenizer, asyncio.get_running_loop())
    if not slot or slot[0].config is not config:  # hashing or comparing a whole config would cost milliseconds
        slot[:] = [Worker(config, tokenizer, processor)]
    return slot[0]
