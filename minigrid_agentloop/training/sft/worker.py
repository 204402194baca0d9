"""verl's SFT trainer on this machine's devices:  python -m minigrid_agentloop.training.sft.worker CONFIG"""

import os
import sys
import tempfile
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from omegaconf import OmegaConf
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils.distributed import initialize_global_process_group

from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.models.shards import check_resumed_checkpoint
from minigrid_agentloop.sampler.vision import Vision
from minigrid_agentloop.training.sft.sequences import sequence_order


class TokenSequences(torch.utils.data.Dataset):
    """All epochs as one, since verl skips an epoch when it resumes at the end of one."""

    def __init__(self, parquet_files: str, config: Any, processor: Any = None, **_: Any) -> None:
        self._vision = None
        if processor:
            self._vision = Vision(processor, positioner=processor)
        self._table = pq.read_table(parquet_files).combine_chunks()
        lengths = pc.list_value_length(self._table["input_ids"]).to_pylist()
        self._order = sequence_order(lengths, config.steps, config.train_batch_size, config.seed)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sequence = self._order[index]
        item = {name: torch.tensor(self._table[name][sequence].as_py()) for name in ("input_ids", "loss_mask")}
        if not self._vision:
            return item | {"position_ids": torch.arange(len(item["input_ids"]))}
        pictures = [open_picture(picture) for picture in self._table["pictures"][sequence].as_py()]
        positions = self._vision.positions(item["input_ids"].tolist(), pictures)
        return item | {"position_ids": positions, "multi_modal_inputs": self._vision.pixels(pictures)}


def _train(rank: int, config: Any, meeting_place: str) -> None:
    ranks = config.trainer.n_gpus_per_node
    meeting = f"file://{meeting_place}/store?rank={rank}&world_size={ranks}"  # a file, so that no port is opened
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), DIST_INIT_METHOD=meeting)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # verl reads them, and makes no use of them
    if config.trainer.device == "cpu":
        torch.distributed.init_process_group("gloo", meeting)  # verl would ask for "cpu:gloo,cpu:gloo"
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    else:
        initialize_global_process_group()
    torch.manual_seed(config.data.seed)  # LoRA's first weights
    trainer = SFTTrainer(config)
    trainer.train_sampler.shuffle = False  # the dataset has its own order
    trainer.fit()
    torch.distributed.destroy_process_group()


def main(config_file: str) -> None:
    config = OmegaConf.load(config_file)
    check_resumed_checkpoint(config.trainer)
    with tempfile.TemporaryDirectory() as meeting_place:
        if config.trainer.n_gpus_per_node == 1:
            _train(0, config, meeting_place)
        else:
            torch.multiprocessing.spawn(_train, (config, meeting_place), nprocs=config.trainer.n_gpus_per_node)


if __name__ == "__main__":
    main(sys.argv[1])
