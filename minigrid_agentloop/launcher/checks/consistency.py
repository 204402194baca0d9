"""The trainer's checks of the settings, made before anything starts."""

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.modes import MODE, OUR_MODES, is_ours
from minigrid_agentloop.config.requirements import curriculum_problems, problems
from minigrid_agentloop.errors import ConfigError, suggest
from minigrid_agentloop.launcher.tasks import count_training_tasks, other_sources

_A = "actor_rollout_ref"
_POSITIVE = (
    "data.train_batch_size",
    f"{_A}.actor.ppo_mini_batch_size",
    f"{_A}.actor.ppo_max_token_len_per_gpu",
    f"{_A}.rollout.n",
    f"{_A}.rollout.val_kwargs.n",
    f"{_A}.rollout.agent.num_workers",
    f"{_A}.rollout.tensor_model_parallel_size",
    "trainer.n_gpus_per_node",
    "trainer.nnodes",
    "trainer.total_training_steps",
)


def check_consistency(config: Config) -> str:
    for key in _POSITIVE:
        value = config.get(key)
        if type(value) is not int or value < 1:
            raise ConfigError(f"{key} must be a whole number of 1 or more.")
    if not is_ours(config.tree):
        raise ConfigError(f"{MODE} must be one of {', '.join(OUR_MODES)}.{suggest(config.get(MODE), OUR_MODES)}")
    settings = config.settings
    groups = config.get("data.train_batch_size")
    found = [*problems(config.tree, settings), *curriculum_problems(settings, settings.levels + other_sources(config))]
    tasks = count_training_tasks(config)
    if tasks is not None and tasks < groups:
        found.append(
            f"There are {tasks} tasks, which is fewer than one batch. "
            "Raise minigrid.rows.train, or lower data.train_batch_size."
        )
    if found:
        raise ConfigError("\n".join(found))
    steps = config.get("trainer.total_training_steps")
    return f"{steps} steps of {groups} groups of {config.get(f'{_A}.rollout.n')} episodes"
