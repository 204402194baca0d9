"""An environment in which a package is installed and does not load, as after a mismatched install."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import Run

pytestmark = pytest.mark.slow
MISMATCH = "operator torchvision::nms does not exist"


def with_broken(package, folder):
    (folder / "broken" / package).mkdir(parents=True)
    (folder / "broken" / package / "__init__.py").write_text(f"raise RuntimeError({MISMATCH!r})")
    return {"PYTHONPATH": str(folder / "broken")}


def test_a_text_run_trains_without_torchvision(tmp_path):
    run = Run(tmp_path, "trainer.total_training_steps=1", env=with_broken("torchvision", tmp_path))
    run.finish("trainer.val_before_train=false", "trainer.test_freq=-1")
    assert run.metrics[-1]["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("package", "override", "named"),
    [("torchvision", "minigrid.env.view=image", "torchvision"), ("tensordict", "minigrid.seed=0", "verl")],
)
def test_a_package_that_the_run_needs_gets_one_sentence(tmp_path, package, override, named):
    command = [sys.executable, "-m", "minigrid_agentloop", "doctor", override]
    environment = os.environ | with_broken(package, tmp_path)
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    (sentence,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert sentence.startswith(f"Error: {named}") and MISMATCH in sentence and "pip install" in sentence
