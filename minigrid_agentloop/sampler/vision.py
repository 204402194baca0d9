"""What a vision model takes beside token ids: the pictures' pixels, and for Qwen's, positions in three dimensions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image


class Vision:
    def __init__(self, processor: Any, positioner: Any) -> None:
        """`positioner` has the model's `get_rope_index`, if there is one."""
        self._processor = processor
        self._rope_index = getattr(positioner, "get_rope_index", None)
        self._placeholder = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        self._inputs_for_size = lru_cache(maxsize=16)(self._process_blank)

    def pixels(self, pictures: Sequence[Image.Image]) -> dict[str, torch.Tensor]:
        return dict(self._processor.image_processor(images=[list(pictures)], return_tensors="pt")) if pictures else {}

    def positions(self, ids: Sequence[int], pictures: Sequence[Image.Image]) -> torch.Tensor:
        """Shape (tokens,). For Qwen's models it is (4, tokens): the place in the text, then time, row and column."""
        in_text = torch.arange(len(ids))
        if not self._rope_index:
            return in_text
        input_ids = torch.tensor([ids])
        grids = [self._inputs_for_size(picture.size)["image_grid_thw"] for picture in pictures]
        in_space, _ = self._rope_index(
            input_ids=input_ids,
            mm_token_type_ids=(input_ids == self._placeholder).int(),
            image_grid_thw=torch.cat(grids) if grids else None,
        )
        return torch.cat([in_text[None], in_space[:, 0]])

    def fingerprint(self, ids: Sequence[int], pictures: Sequence[Image.Image]) -> list[int]:
        """The ids with a hash of the picture for each placeholder, so that prompts with other pictures differ."""
        hashes = []
        for picture in pictures:
            hashes += [-1 - abs(hash(picture.tobytes()))] * self._placeholders_of(picture)
        remaining = iter(hashes)
        return [next(remaining) if token == self._placeholder else token for token in ids]

    def after(self, read_ids: Sequence[int], pictures: Sequence[Image.Image]) -> Sequence[Image.Image]:
        """The pictures that come after the start of a prompt."""
        read = read_ids.count(self._placeholder)
        count = 0
        while read > 0:
            read -= self._placeholders_of(pictures[count])
            count += 1
        return pictures[count:]

    def _placeholders_of(self, picture: Image.Image) -> int:
        return int((self._inputs_for_size(picture.size)["input_ids"] == self._placeholder).sum())

    def _process_blank(self, size: tuple[int, int]) -> Any:
        return self._processor(text=[self._processor.image_token], images=[Image.new("RGB", size)], return_tensors="pt")
