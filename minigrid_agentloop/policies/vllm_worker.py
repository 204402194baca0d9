"""What runs inside vLLM's workers, so that they leave nothing behind, open no port and drop no weights."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from torch.distributed import TCPStore

from minigrid_agentloop.policies.vllm_process import OWNER


class TidyWorker:
    """A `worker_extension_cls`. An engine whose owner was killed would keep the GPU."""

    def __new__(cls, **arguments: Any) -> "TidyWorker":
        owner = psutil.Process(int(os.environ[OWNER]))
        threading.Thread(target=_end_with, args=[owner], daemon=True).start()
        worker = super().__new__(cls)
        worker.keep_store_on_loopback(**arguments)
        return worker

    def keep_store_on_loopback(self, rank: int | None = None, distributed_init_method: str = "", **_: Any) -> None:
        """vLLM's ranks meet in a store of torch's, which would listen on every interface whatever host it is given.

        So it is served from here first. torch shares it with whatever in this process asks for one on that port.
        """
        address = urlsplit(distributed_init_method)
        if rank != 0 or address.hostname != "127.0.0.1":
            return
        listener = socket.create_server((address.hostname, address.port))
        self._store = TCPStore(
            address.hostname, address.port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )

    def unplaced_adapter_layers(self) -> list[str]:
        """Those whose update vLLM passes over in silence: it has no such layer, or calls it by a way round the LoRA."""
        loras = self.model_runner.lora_manager._adapter_manager  # type: ignore[attr-defined]
        everywhere = loras.model.named_modules(remove_duplicate=False)
        bare = {module for name, module in everywhere if not name.endswith(".base_layer")}
        placed = {name for name, layer in loras.modules.items() if layer.base_layer not in bare}
        unplaced = []
        for adapter in loras.list_adapters().values():
            for name, layer in adapter.loras.items():
                halves = layer.lora_b if layer.is_packed else [layer.lora_b]
                if name not in placed and any(half is not None and half.any() for half in halves):
                    unplaced.append(name)
        return unplaced

    def unlink_shared_memory(self) -> None:
        """Call it once all processes have attached. The kernel then frees the segments however those end."""
        # By inode, since a semaphore is mapped under the temporary name that it was made with.
        inodes = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line}
        for entry in os.scandir("/dev/shm"):
            if entry.name.startswith(("psm_", "sem.mp-")) and str(entry.inode()) in inodes:
                Path(entry).unlink(missing_ok=True)


def _end_with(owner: psutil.Process) -> None:
    # `owner.wait()` would go on until the owner's parent had collected its exit status.
    with suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
