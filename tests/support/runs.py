"""Real `main_ppo` runs through the launchers, as small as they can be."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import psutil
import torch

from minigrid_agentloop.files import read_jsonl
from tests.support.commands import evaluate
from tests.support.forking import stand_in_of
from tests.support.servers import ROOT, wait_until

SMALL = [
    "data.train_batch_size=4",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.rollout.n=4",
    "minigrid.rows.train=8",  # two steps an epoch
    "minigrid.rows.val=5",
    "minigrid.episode.max_turns=6",
    "minigrid.episode.train_max_turns=6",
    "minigrid.reward.weights.wasted=0.3",  # so that every step has a gradient
    "minigrid.log.train_share=1",
    "trainer.total_epochs=1",
    "trainer.test_freq=2",
    "trainer.save_freq=1",
]
MISMATCH = "operator torchvision::nms does not exist"


def with_broken(package, folder):
    """The environment in which a package is installed and does not load."""
    (folder / "broken" / package).mkdir(parents=True)
    (folder / "broken" / package / "__init__.py").write_text(f"raise RuntimeError({MISMATCH!r})")
    return {"PYTHONPATH": str(folder / "broken")}


class Run:
    def __init__(self, folder, *overrides, launcher="grpo_cpu.sh", env=None, program=None, sizes=SMALL):
        self.out_dir = Path(folder) / "a run"
        self._output = Path(folder) / "output.txt"
        program = program or ["bash", ROOT / "launch" / launcher]
        self._command = [*program, *sizes, f"minigrid.out_dir={self.out_dir}", *overrides]
        self._mark = uuid4().hex
        self._env = os.environ | {"TEST_RUN_MARK": self._mark, "SPT_NOENV": "1"} | (env or {})

    @contextmanager
    def started(self, *overrides):
        command = [*self._command, *overrides]
        self._stand_in = stand_in_of(command)
        self._earlier = set(psutil.Process().children(recursive=True))
        path = f"{Path(self._stand_in or sys.executable).parent}:{self._env['PATH']}"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=self._env | {"PATH": path}, cwd=self._output.parent
            )
        try:
            yield self
        finally:
            self.kill()

    def finish(self, *overrides):
        with self.started(*overrides):
            self.expect_exit(0)

    def expect_exit(self, status):
        assert self.process.wait(600) == status, self.output
        if self._stand_in:  # a forked process is no descendant of the run's, which so cannot end its children
            self.kill()
        else:
            assert self.processes() == []

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, 600)
        assert condition(), self.output

    def wait_for_step(self, step):
        self.wait_for(lambda: step in self.steps)

    def assert_eval_repeats_validation(self, step, out_dir, *overrides):
        _, evaluated = evaluate(
            out_dir, f"minigrid.eval.model={self.out_dir}", f"minigrid.eval.step={step}", *overrides
        )
        validated = self.played(step, "val")
        played = [
            {(e["level"], e["seed"]): (e["turns"], e["reward"], e.get("notebook"), e.get("earlier")) for e in each}
            for each in (evaluated, validated)
        ]
        assert played[0] == played[1] != {}

    def played(self, step, phase="train"):
        return [episode for episode in self.episodes if (episode["step"], episode["phase"]) == (step, phase)]

    def processes(self):
        """All that this run started, found by a mark in their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_RUN_MARK") == self._mark:
                    found.append(process)
        return found

    def _forks(self):
        """Those of the tests' fork server have no mark. Left to end by themselves, they might yet finish a save."""
        found = []
        for process in set(psutil.Process().children(recursive=True)) - self._earlier:
            with suppress(psutil.Error):
                if Path(process.cwd()) == self._output.parent:
                    found.append(process)
        return found

    def kill(self):
        for process in [*self._forks(), *reversed(self.processes())]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def metrics(self):
        return self._read("metrics.jsonl")

    @property
    def episodes(self):
        return self._read("episodes.jsonl")

    @property
    def steps(self):
        return [line["step"] for line in self.metrics]

    def checkpoint(self, step):
        return self.out_dir / f"checkpoints/global_step_{step}"

    def _read(self, name):
        return list(read_jsonl(self.out_dir / name)) if (self.out_dir / name).exists() else []


def adam(run, step):
    return torch.load(run.checkpoint(step) / "actor/optim_world_size_1_rank_0.pt", weights_only=False)["state"]


def first_moments(run, step):
    return torch.cat([each["exp_avg"].to_local().flatten() for each in adam(run, step).values()])


def assert_each_chain_read_its_own_last_rewrite(run, steps, group_size):
    """Episodes are logged by their place in the batch. Return the notebooks after each step."""
    history = [{}]
    for step in range(1, steps + 1):
        history.append({})
        for place, episode in enumerate(run.played(step)):
            name = "rank{}_br{}_train.md".format(*divmod(place, group_size))
            read = [*episode.get("earlier", ()), episode][0]["notebook"]
            assert read == history[-2].setdefault(name, read)
            history[-1][name] = episode["rewrite"]["notebook"]
    assert len(set(history[-1].values())) > 3
    assert {path.name: path.read_text().strip() for path in run.out_dir.glob("memory/rank*")} == history[-1]
    return history
