"""For `model.external_lib`: verl's own FSDP engine, on a CPU."""

from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

import minigrid_agentloop.training.cpu.engine  # noqa: F401  (it starts the process group)

EngineRegistry._engines["language_model"]["fsdp2"]["cpu"] = FSDPEngineWithLMHead
