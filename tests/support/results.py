"""Folders of results that are written by hand, around the config of a real run."""

from pathlib import Path

import yaml

STORED = Path(__file__).parents[1] / "stored/release-0.1"


def write_config(folder, steps, seed=0, estimator="grpo"):
    config = yaml.load((STORED / "train/config.yaml").read_text(), yaml.CSafeLoader)
    config["minigrid"]["seed"] = config["data"]["seed"] = seed
    config["algorithm"]["adv_estimator"] = estimator
    config["trainer"]["total_training_steps"] = steps
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
