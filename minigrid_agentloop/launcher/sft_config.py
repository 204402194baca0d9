"""verl's SFT trainer has a config tree of its own. This fills it in from ours."""

from hydra import compose, initialize_config_dir
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minigrid_agentloop.config.compose import Config, verl_config_dir
from minigrid_agentloop.config.requirements import with_our_engine
from minigrid_agentloop.errors import ConfigError, one_line

SEQUENCES = "rows.parquet"


def lora_rank(config: Config) -> int:
    own = config.settings.sft.lora_rank
    return config.get("actor_rollout_ref.model.lora_rank") if own is None else own


def sft_config(config: Config, model: str, steps: int) -> DictConfig:
    settings = config.settings
    shared = config.resolved()
    actor = shared["actor_rollout_ref"]["actor"]
    engine = {key: actor["fsdp_config"].get(key) for key in ("model_dtype", "use_torch_compile", "mixed_precision")}
    libraries = with_our_engine(config.get("actor_rollout_ref.model.external_lib"), config.get("trainer.device"))
    own_model = {"path": model, "lora_rank": lora_rank(config), "external_lib": libraries}
    ours = {
        "model": shared["actor_rollout_ref"]["model"] | own_model,
        "engine": engine | {"strategy": actor["strategy"]},
        "optim": {
            "lr": settings.sft.lr,
            "betas": [0.9, 0.95],
            "lr_scheduler_type": "cosine",
            "lr_warmup_steps_ratio": 0.03,
            "zero_indexed_step": False,
            "override_optimizer_config": actor["optim"]["override_optimizer_config"],
        },
        "data": {
            "train_files": str(config.out_dir / SEQUENCES),
            "custom_cls": {"path": "pkg://minigrid_agentloop.training.sft.worker", "name": "TokenSequences"},
            "train_batch_size": settings.sft.batch_size,
            "max_token_len_per_gpu": actor["ppo_max_token_len_per_gpu"],
            "use_dynamic_bsz": settings.sft.micro_batch_size is None,
            "micro_batch_size_per_gpu": settings.sft.micro_batch_size,
            "num_workers": 0,
            "steps": steps,
            "seed": settings.seed,
        },
        "checkpoint": {"save_lora_only": True},
        "trainer": {
            key: shared["trainer"][key]
            for key in ("device", "n_gpus_per_node", "project_name", "experiment_name", "default_local_dir")
        }
        | {
            "total_epochs": 1,
            "save_freq": settings.sft.save_freq,
            "max_ckpt_to_keep": shared["trainer"]["max_actor_ckpt_to_keep"],
            "logger": [*dict.fromkeys([*shared["trainer"]["logger"], "file"])],
        },
    }
    with initialize_config_dir(str(verl_config_dir()), version_base=None):
        tree = compose("sft_trainer_engine")
    OmegaConf.set_struct(tree, False)
    tree.merge_with(ours)
    OmegaConf.set_struct(tree, True)
    try:
        tree.merge_with_dotlist(settings.sft.verl_overrides)
    except OmegaConfBaseException as error:
        raise ConfigError(f"minigrid.sft.verl_overrides: {one_line(str(error).splitlines()[0])}.") from None
    return tree
