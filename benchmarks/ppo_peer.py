"""Stable-Baselines3's PPO with the RL Zoo's MiniGrid settings, scored on the test tasks that `eval` plays.

python -m benchmarks.ppo_peer LEVEL STEPS [--max-turns N] [--seed N]

It needs `stable-baselines3`. It trains on any layout, the test tasks' included, and reads the 7x7 symbolic view. The
Zoo adds the mission's letters. They never change on these levels, and are left out since they take most of the time.
"""

import argparse
import asyncio
import time
from functools import partial

import gymnasium
import torch
from gymnasium.wrappers import FlattenObservation
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import EnvSettings
from minigrid_agentloop.data.splits import choose_starts
from minigrid_agentloop.server.levels import find_level, level_ids

TEST_TASKS = 100


def make_level(level: str, max_turns: int | None) -> gymnasium.Env:
    cap = {"max_steps": max_turns} if max_turns else {}
    return FlattenObservation(ImgObsWrapper(gymnasium.make(level_ids()[level], **cap)))


async def test_seeds(level: str) -> list[int]:
    with server_url(EnvSettings()) as url:
        async with EnvServer(url(), EnvSettings()) as server:
            starts = await choose_starts(server, level, "test", TEST_TASKS)
    return [start.task.seed for start in starts]


def wins(model: PPO, normalizer: VecNormalize, env: gymnasium.Env, seed: int) -> bool:
    view, _ = env.reset(seed=seed)
    while True:
        action, _ = model.predict(normalizer.normalize_obs(view), deterministic=False)
        view, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            return float(reward) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("level", type=find_level)
    parser.add_argument("steps", type=int)
    parser.add_argument("--max-turns", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    make = partial(make_level, options.level, options.max_turns)
    seeds = asyncio.run(test_seeds(options.level))

    torch.set_num_threads(1)
    began = time.process_time()
    envs = VecNormalize(make_vec_env(make, n_envs=8, seed=options.seed))
    fused_adam = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
    # The Zoo's other settings are PPO's defaults.
    model = PPO("MlpPolicy", envs, n_steps=128, learning_rate=2.5e-4, policy_kwargs=fused_adam, seed=options.seed)
    model.learn(options.steps)
    minutes = (time.process_time() - began) / 60

    env = make()
    won = sum(wins(model, envs, env, seed) for seed in seeds)
    print(f"{options.level}: {won} of {len(seeds)} after {model.num_timesteps:,} steps and {minutes:.1f} CPU minutes")


if __name__ == "__main__":
    main()
