import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.checks.node_check import check_node
from minigrid_agentloop.launcher.ray import local_ray_environment
from tests.support.playing import make_settings
from tests.support.runs import Run, assert_each_chain_read_its_own_last_rewrite
from tests.support.servers import ROOT, free_port

# `ray start --address` refuses to join on loopback; Ray's own test cluster starts the same processes.
TWO_NODES = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
node = {"num_cpus": 5, "num_gpus": 1, "object_store_memory": 300_000_000}
cluster.add_node(include_dashboard=False, **node)
os.environ["VERL_USE_EXTERNAL_PLUGINS"] = sys.argv[1]
cluster.add_node(**node)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def two_nodes(plugins_on_the_second="auto"):
    with tempfile.TemporaryDirectory() as home:
        private = local_ray_environment(Path(home)) | {"RAY_AUTH_MODE": "token", "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", TWO_NODES, plugins_on_the_second]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | private, **pipes) as cluster:
            address = next(line.strip() for line in cluster.stdout if line.startswith("127.0.0.1:"))
            yield private | {"RAY_ADDRESS": address}
            cluster.communicate(timeout=60)


def cluster_run(folder, env, *overrides):
    return Run(folder, "recipe=cpu", "trainer.nnodes=2", *overrides, launcher="grpo_cluster.sh", env=env)


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_train_validate_and_resume(tmp_path, quick_start):
    memory = ["memory=branch", "minigrid.attempts.count=2", "minigrid.attempts.carry=both"]
    (tmp_path / "own.py").write_text("first = lambda groups: groups[0][:1]\nshout = lambda seen: seen.text.upper()")
    hooks = [
        f"minigrid.credit.function={ROOT}/examples/turn_credit.py:credit",
        f"+minigrid.reward.functions.count={ROOT}/examples/count_bonus.py:count_bonus",
        *("+minigrid.reward.weights.count=0.02", "minigrid.prompt.observation=own.py:shout"),
        *("+minigrid.imitation.functions.first=own.py:first", "+minigrid.imitation.weights.first=0.1"),
    ]
    with two_nodes() as env:
        run = cluster_run(tmp_path, env, *memory, *hooks)
        run.finish("trainer.total_training_steps=2", quick_start)
        run.finish("trainer.total_training_steps=3", quick_start)
    assert "Resuming from step 2" in run.output and "2 nodes have the plugin" in run.output
    assert run.steps == [0, 1, 2, 3] and run.metrics[3]["val/episodes"] == 5
    assert all(line["rollout_corr/log_ppl_abs_diff"] < 1e-4 < line["actor/grad_norm"] for line in run.metrics[1:])
    assert len(list(run.checkpoint(3).glob("actor/model_world_size_2_rank_*.pt"))) == 2
    assert_each_chain_read_its_own_last_rewrite(run, steps=3, group_size=4)
    assert run.metrics[3]["imitation/first/episodes"] == 3 and run.metrics[3]["train/reward/count"] > 0
    assert all("FACING" in episode["turns"][0]["observation"] for episode in run.played(3))
    run.assert_eval_repeats_validation(3, tmp_path / "eval", "minigrid.eval.trust_remote_code=true")


@pytest.mark.slow
@pytest.mark.long
def test_a_node_without_the_plugin_is_named_before_training(tmp_path):
    with two_nodes(plugins_on_the_second="none") as env, cluster_run(tmp_path, env).started() as run:
        run.expect_exit(2)
    assert run.output.count("verl does not load the plugin") == 1
    assert not (run.out_dir / "train.log").exists()


@pytest.mark.slow
def test_a_job_from_a_bare_machine_runs_the_python_that_the_head_has(tmp_path):
    def bash(*words, **env):
        return subprocess.run(["bash", *words], env={"PATH": "/usr/bin:/bin"} | env, capture_output=True, text=True)

    launcher = [ROOT / "launch/grpo_cluster.sh", "recipe=cpu", "--dry-run"]
    shown = bash(*launcher, RAY_ADDRESS="http://head:8265", MINIGRID_HOME=str(tmp_path)).stdout
    client, entrypoint = shown.strip().split(" -- ")
    assert client.startswith(f"{tmp_path}/venv-submit/")

    on_the_head = bash("-c", f"{entrypoint} --dry-run", PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")
    assert f"{tmp_path}/runs/" in on_the_head.stdout, on_the_head.stderr
    assert "Set CLUSTER_PYTHON" in bash("-c", f"{entrypoint} --dry-run").stderr


@pytest.mark.slow
def test_a_batch_job_on_one_node_starts_a_ray_of_its_own(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$3"\n')  # a list of one node is that node's name
    (tmp_path / "scontrol").chmod(0o700)
    slurm = {
        "SLURM_SUBMIT_DIR": str(ROOT),
        "SLURM_JOB_NODELIST": "node1",
        "SLURM_JOB_ID": "1",
        "SLURM_GPUS_ON_NODE": "2",
    }
    env = os.environ | slurm | {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["bash", ROOT / "launch/slurm.sh", "recipe=cpu", "--dry-run"], env=env, text=True)
    assert re.findall(r"ray_init.address=\W*(\w+)", shown) == ["local"]
    assert "trainer.n_gpus_per_node=2" in shown


def test_amds_variable_reaches_no_trainer(tmp_path):
    """Both `train` and `sft` start theirs in this way."""
    slurms = {"ROCR_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0"}
    program = "import os, sys; from pathlib import Path; from minigrid_agentloop.launcher.process import supervise\n"
    program += "supervise(['env'], dict(os.environ), Path(sys.argv[1]), lambda: None)"
    subprocess.run([sys.executable, "-c", program, tmp_path / "log"], env=os.environ | slurms, check=True)
    assert re.findall(r"\w+_VISIBLE_DEVICES=0", (tmp_path / "log").read_text()) == ["CUDA_VISIBLE_DEVICES=0"]


def question(env):
    needs = {"gpus": 0, "modules": [], "needs_bf16": False, "needs_wandb": False, "workload": None}
    return {"minigrid": make_settings(env=env).model_dump(), "markers": [], "model": "tiny", **needs}


@pytest.mark.parametrize(
    ("change", "env", "complaint"),
    [
        ({"markers": ["/not/shared/.marker"]}, {}, "/not/shared is not shared with this node"),
        ({"model": "/no/such/model"}, {}, "model folder"),
        ({"modules": ["no_such_sampler"]}, {}, "no_such_sampler is not installed"),
        ({"gpus": 4096}, {}, "GPU"),
        ({}, {"url": f"localhost:{free_port()}"}, "is a loopback address"),
        ({}, {"url": "localhost:1", "token_env": "NOT_SET_ANYWHERE"}, "is not set"),
    ],
    ids=["folder", "model", "module", "gpus", "loopback", "token"],
)
def test_what_a_node_can_lack(change, env, complaint):
    with pytest.raises(ConfigError, match=complaint):
        check_node(question(env) | change)


def test_a_node_with_amds_variable_beside_nvidias_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    with pytest.raises(ConfigError, match="ROCR_VISIBLE_DEVICES"):
        check_node(question({}))
