"""verl would take a quoted "false" for true."""

import pytest

from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.errors import ConfigError


def test_text_in_the_place_of_a_number_or_a_switch_is_refused():
    wrong = ["trainer.val_before_train=no", "actor_rollout_ref.actor.optim.lr='1e-5'", "minigrid.seed='3'"]
    right = ["trainer.experiment_name='2024'", "minigrid.prompt.thinking=no"]
    with pytest.raises(ConfigError) as refusal:
        load_config(["recipe=l40s", *wrong, *right])
    named = {line.split()[0] for line in str(refusal.value).splitlines()}
    assert named == {each.partition("=")[0] for each in wrong}
