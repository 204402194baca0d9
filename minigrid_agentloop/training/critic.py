"""PPO's critic: the actor's kind of model with a value head, on the same engine, with or without LoRA."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForTokenClassification
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils.fsdp_utils import get_init_weight_context_manager
from verl.utils.import_utils import import_external_libs
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.training.engine import Engine


@dataclass
class CriticModelConfig(HFModelConfig):
    """verl builds this in the trainer's process, and so would not import `external_lib` in the critic's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        import_external_libs(self.external_lib)


@EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cuda", vendor="nvidia")
class CriticEngine(FSDPEngineWithValueHead, Engine):
    def _build_module(self) -> Any:
        """verl's loader demands flash-attn, whatever the config says."""
        config = self.model_config
        architecture = config.hf_config
        architecture.num_labels = 1
        architecture.classifier_dropout = 0.0
        dtype = PrecisionType.to_dtype(self.engine_config.model_dtype or "fp32")
        # Unless the embeddings are tied, only the first rank reads the weights. FSDP sends the others their shards.
        loading = get_init_weight_context_manager(not architecture.tie_word_embeddings, self.device_mesh)
        with loading():
            module, report = AutoModelForTokenClassification.from_pretrained(
                config.local_path,
                dtype=dtype,
                config=architecture,
                trust_remote_code=config.trust_remote_code,
                output_loading_info=True,
            )
        # A new head starts at 0, so every value does, and a checkpoint of the adapter alone is whole.
        for name in report["missing_keys"]:
            torch.nn.init.zeros_(module.get_parameter(name))
        apply_monkey_patch(module, self.ulysses_sequence_parallel_size, self.use_remove_padding)
        if config.enable_gradient_checkpointing:
            module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return module.to(dtype)

    def _build_lora_module(self, module: Any) -> Any:
        """The head gets an adapter like any linear layer. With one output, that can be any head at all."""
        module.prepare_inputs_for_generation = None  # verl tells PEFT that the model generates text
        module = super()._build_lora_module(module)
        if not any(parameter.requires_grad for parameter in module.score.parameters()):
            raise ConfigError("The critic's head would not be trained. Add `score` to critic.model.target_modules.")
        return module

    def _needs_every_position(self, micro_batch: Any) -> bool:
        return True
