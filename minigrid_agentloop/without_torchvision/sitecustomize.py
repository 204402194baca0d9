"""With this folder on PYTHONPATH, a process takes torchvision for not installed."""

import sys

sys.modules["torchvision"] = None  # type: ignore[assignment]
