"""The agent loop's way to the CPU samplers. verl's makes three Ray calls a turn, which cost more than a tiny model."""

import asyncio
import zlib
from typing import Any

from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

_GATHER_SECONDS = 0.004


class BatchingClient(LLMServerClient):
    """Requests that wait together travel together. An episode stays with the sampler that has its prefix."""

    def __init__(self, samplers: list[Any], **options: Any) -> None:
        super().__init__(**options)
        self._samplers = samplers
        self._waiting: list[list[tuple[dict[str, Any], asyncio.Future[Any]]]] = [[] for _ in samplers]
        self._senders: dict[int, asyncio.Task[None]] = {}

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **media: Any
    ) -> TokenOutput:
        replica = zlib.crc32(request_id.encode()) % len(self._samplers)
        answer = asyncio.Future[Any]()
        prompt = {"prompt_ids": prompt_ids, "pictures": media.get("image_data") or (), "episode": request_id}
        self._waiting[replica].append((sampling_params | prompt, answer))
        if replica not in self._senders or self._senders[replica].done():
            self._senders[replica] = asyncio.create_task(self._send(replica))
        result = await answer
        if isinstance(result, Exception):
            raise result
        return TokenOutput(**result)

    async def _send(self, replica: int) -> None:
        while self._waiting[replica]:
            await asyncio.sleep(_GATHER_SECONDS)
            batch = self._waiting[replica]
            self._waiting[replica] = []
            try:
                results = await self._samplers[replica].generate_batch.remote([request for request, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result)
