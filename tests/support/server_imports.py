"""What `minigrid-agentloop serve` imports."""

import sys
from importlib import import_module

sys.modules.setdefault("gradio", None)
for module in ("cli.main", "cli.serve", "server.serve"):
    import_module(f"minigrid_agentloop.{module}")
