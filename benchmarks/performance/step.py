"""A whole training step with real vLLM: ours, and verl's stock trainer with a plain loop.

Both have the same model, tasks, server, history and sampler. The server is the plain one for ours too, so that the
observations are the same tokens. Both train on zero-advantage groups.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.performance.load import Row, peak_memory
from benchmarks.performance.server import PLAIN_SERVER
from minigrid_agentloop.config.compose import ENV_VARS, MODEL, Config
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE, quick_python
from minigrid_agentloop.launcher.process import supervise
from minigrid_agentloop.launcher.ray import driver_environment, local_ray_values
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.train import MAIN_PPO
from minigrid_agentloop.storage.run_folder import TINY_FOLDER
from tests.support.servers import ROOT, Server, running

# fp32, since this kind of CPU emulates bf16, which would make the trainer's share far larger than on a GPU.
_ALIKE = [
    *("recipe=l40s", "precision=fp32", "minigrid.tiny.architecture=qwen3", "minigrid.skip_no_signal=false"),
    *("minigrid.rows.train=4", "minigrid.rows.val=1"),
    *("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=-1"),
]
MAZES = ["minigrid.levels=MiniGrid-MultiRoom-N4-S5-v0", "data.train_batch_size=2", "trainer.total_training_steps=3"]
_CASES = {
    "32 GoToLocal episodes of up to 20 turns": [
        *("minigrid.levels=GoToLocal", "minigrid.episode.max_turns=20", "trainer.total_training_steps=4")
    ],
    "16 MultiRoom episodes of 120 turns": [*MAZES, "minigrid.episode.max_turns=120"],
}
_PARTS = {"rollout": ["gen"], "training": ["old_log_prob", "adv", "update_actor"], "sync": ["update_weights"]}
Steps = list[dict[str, float]]


def measure() -> Iterator[Row]:
    for name, case in _CASES.items():
        with tempfile.TemporaryDirectory() as folder, running(Server([PLAIN_SERVER])) as server:
            overrides = overrides_for(case, server, folder)
            ours, gibibytes = our_steps(overrides, folder)
            theirs = _stock_steps(resolve(overrides, rehearsing=True))
        ratio = mean(theirs, "timing_s/step") / mean(ours, "timing_s/step")
        yield (
            f"A training step with real vLLM, of {name}",
            f"the plain loop: {describe(theirs)}",
            f"{describe(ours)}, in {gibibytes:.1f} GiB: {ratio:.1f} times faster",
        )


def overrides_for(case: list[str], server: Server, folder: str) -> list[str]:
    return [*_ALIKE, *case, f"minigrid.env.url={server.url}", f"minigrid.out_dir={folder}"]


def our_steps(overrides: list[str], folder: str) -> tuple[Steps, float]:
    """Without the first step, which warms up, and with the run's peak memory."""
    command = ["bash", ROOT / "launch/grpo_l40s.sh", "--rehearse", *overrides]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        gibibytes = peak_memory(run)
    return list(read_jsonl(Path(folder, "metrics.jsonl")))[1:], gibibytes


def _stock_steps(config: Config) -> Steps:
    out_dir, log = config.out_dir, config.out_dir / "stock.jsonl"
    (out_dir / "loop.yaml").write_text(f"- name: minigrid\n  _target_: {__package__}.plain_loop.PlainLoop\n")
    config = config.with_values(
        {
            MODEL: str(out_dir / TINY_FOLDER),
            "trainer.v1.trainer_mode": "sync",
            "trainer.logger": ["file"],
            # Without flash-attn, verl attends to packed sequences through a dense mask, and padding is faster.
            "actor_rollout_ref.model.use_remove_padding": False,
            "actor_rollout_ref.model.external_lib": f"{__package__}.stock_engine",
            "actor_rollout_ref.rollout.agent.agent_loop_config_path": str(out_dir / "loop.yaml"),
            f"{ENV_VARS}.VERL_FILE_LOGGER_PATH": str(log),
            f"{ENV_VARS}.PYTHONPATH": str(ROOT),
            **local_ray_values(config),
        }
    )
    with tempfile.TemporaryDirectory() as home, quick_python(config) as python:
        command = [python, *MAIN_PPO[1:], *config.with_values({PY_EXECUTABLE: python}).overrides]
        if supervise(command, driver_environment(config, Path(home)), out_dir / "stock.log", lambda: None):
            raise RuntimeError((out_dir / "stock.log").read_text()[-5000:])
    return [line["data"] for line in read_jsonl(log)][1:]


def mean(steps: Steps, key: str) -> float:
    return fmean(step[key] for step in steps)


def describe(steps: Steps) -> str:
    parts = [f"{name} {sum(mean(steps, f'timing_s/{key}') for key in keys):.1f}" for name, keys in _PARTS.items()]
    tokens = mean(steps, "perf/total_num_tokens")
    return f"{mean(steps, 'timing_s/step'):.1f} s ({', '.join(parts)}) for {tokens:,.0f} tokens"
