"""With one replica there is no load to balance. verl's client would still ask its balancer twice in every turn."""

from typing import Any

from verl.workers.rollout.llm_server import LLMServerClient


class DirectClient(LLMServerClient):
    def __init__(self, server: Any, **options: Any) -> None:
        super().__init__(**options)
        self._server = server

    async def _acquire_server(self, request_id: str, **_: Any) -> tuple[str, Any]:
        return "", self._server

    def _release_server(self, server_id: str, request_id: str | None = None) -> None:
        pass
