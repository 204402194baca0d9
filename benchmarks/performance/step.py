"""A whole training step with real vLLM: ours, and verl's stock trainer with a plain loop.

All three runs have the same model, tasks, server, history and sampler. The server is the plain one for ours too, so
that the observations are the same tokens. Zero-advantage groups are trained on in all three.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.performance.load import Row
from benchmarks.performance.server import PLAIN_SERVER
from minigrid_agentloop.config.compose import ENV_VARS, MODEL, Config
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.launcher.process import supervise
from minigrid_agentloop.launcher.ray import driver_environment, local_ray_values
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.train import MAIN_PPO
from minigrid_agentloop.storage.run_folder import TINY_FOLDER
from tests.support.servers import ROOT, Server, running

# fp32, since this kind of CPU emulates bf16, which would make the trainer's share far larger than on a GPU.
_ALIKE = [
    *("recipe=l40s", "precision=fp32", "minigrid.levels=GoToLocal", "minigrid.episode.max_turns=20"),
    "minigrid.tiny.architecture=qwen3",
    *("minigrid.rows.train=4", "minigrid.skip_no_signal=false", "trainer.total_training_steps=4"),
    *("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=-1"),
]
_PARTS = {"rollout": ["gen"], "training": ["old_log_prob", "adv", "update_actor"], "sync": ["update_weights"]}
Steps = list[dict[str, float]]


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, running(Server([PLAIN_SERVER])) as server:
        overrides = [*_ALIKE, f"minigrid.env.url={server.url}", f"minigrid.out_dir={folder}"]
        launcher = ["bash", ROOT / "launch/grpo_l40s.sh", "--rehearse"]
        subprocess.run([*launcher, *overrides], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        ours = list(read_jsonl(Path(folder, "metrics.jsonl")))[1:]  # the first step warms up
        for loop, name in {"PlainLoop": "the plain loop", "PerTurnLoop": "a sequence for each turn"}.items():
            theirs = _stock_steps(resolve(overrides, rehearsing=True), loop)
            ratio = _mean(theirs, "timing_s/step") / _mean(ours, "timing_s/step")
            yield (
                "A training step with real vLLM, of 32 episodes of up to 20 turns",
                f"{name}: {_describe(theirs)}",
                f"{_describe(ours)}: {ratio:.1f} times faster",
            )


def _stock_steps(config: Config, loop: str) -> Steps:
    out_dir, log = config.out_dir, config.out_dir / f"{loop}.jsonl"
    (out_dir / "loop.yaml").write_text(f"- name: minigrid\n  _target_: {__package__}.plain_loop.{loop}\n")
    config = config.with_values(
        {
            MODEL: str(out_dir / TINY_FOLDER),
            "trainer.v1.trainer_mode": "sync",
            "trainer.total_training_steps": 3 if loop == "PerTurnLoop" else 4,  # its steps take minutes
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
    with tempfile.TemporaryDirectory() as home:
        environment = driver_environment(config, Path(home))
        if supervise([*MAIN_PPO, *config.overrides], environment, out_dir / "stock.log", lambda: None):
            raise RuntimeError((out_dir / "stock.log").read_text()[-5000:])
    return [line["data"] for line in read_jsonl(log)][1:]


def _mean(steps: Steps, key: str) -> float:
    return fmean(step[key] for step in steps)


def _describe(steps: Steps) -> str:
    parts = [f"{name} {sum(_mean(steps, f'timing_s/{key}') for key in keys):.1f}" for name, keys in _PARTS.items()]
    tokens = _mean(steps, "perf/total_num_tokens")
    return f"{_mean(steps, 'timing_s/step'):.1f} s ({', '.join(parts)}) for {tokens:,.0f} tokens"
