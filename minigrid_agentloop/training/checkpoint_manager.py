"""How our engine resumes: from files that any version of torch wrote, and without running code that they name."""

from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shards import Shard, read_shards


class CheckpointManager(FSDPCheckpointManager):
    """Saves as verl's does. On loading, verl's rebuilds device meshes, which fails under another version of torch."""

    def load_checkpoint(self, local_path: str | None, **_: Any) -> None:
        if local_path is None:
            return
        if self.should_load_model:
            weights = self._read(local_path, "model")
            outcome = self.model.load_state_dict(weights, strict=not self.is_lora_only_state_dict(weights))
            if outcome.unexpected_keys:
                raise ConfigError(f"{local_path} holds an adapter for other layers. Check the model's target_modules.")
        if self.should_load_optimizer:
            # Only the moments are taken. The rate and the rest are the config's, which a branch may have changed.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict(self._read(local_path, "optim") | {"param_groups": groups})
        if self.should_load_extra:
            extra = self._read(local_path, "extra_state")
            self.load_rng_state(extra["rng"])
            if self.lr_scheduler and extra["lr_scheduler"]:
                self._move_schedule_to(extra["lr_scheduler"]["last_epoch"])

    def _move_schedule_to(self, step: int) -> None:
        schedule = self.lr_scheduler
        rates = [rate * share(step) for rate, share in zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)]
        schedule.load_state_dict(schedule.state_dict() | {"last_epoch": step, "_last_lr": rates})
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _read(self, folder: str, part: str) -> dict[str, Any]:
        """This rank's file, with its shards on the mesh of the running model."""
        by_shape = {parameter.shape: parameter for parameter in self.model.parameters()}

        def place(shard: Shard) -> DTensor:
            like = by_shape[shard.whole_shape]  # FSDP shards all tensors of one shape alike
            return DTensor.from_local(
                shard.values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )

        stored = read_shards(Path(folder, f"{part}_world_size_{self.world_size}_rank_{self.rank}.pt"))
        return tree_map_only(Shard, place, stored)
