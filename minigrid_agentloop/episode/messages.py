"""A conversation as the messages of OpenAI's chat API, for whoever reads no token ids."""

from typing import Any

from minigrid_agentloop.episode.pictures import to_base64
from minigrid_agentloop.episode.prompts import CHARACTERS_PER_TOKEN
from minigrid_agentloop.episode.types import Call, Message, Reply

Chat = list[dict[str, Any]]
BLANK = "(nothing)"  # endpoints refuse an empty message
_TOKENS_AROUND_A_MESSAGE = 8
_TOKENS_OF_A_CALL = 24
_TOKENS_OF_A_PICTURE = 256


def with_message(chat: Chat, message: Message) -> Chat:
    """The API takes no picture in a tool's result, so there the picture follows in a message of its own."""
    parts: list[dict[str, Any]] = []
    if message.picture:
        parts.append({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{to_base64(message.picture)}"}})
    if message.tool is not None:
        call_id = chat[-1]["tool_calls"][0]["id"]
        result = {"role": "tool", "tool_call_id": call_id, "content": message.text or "See the picture."}
        return [*chat, result, {"role": "user", "content": parts}] if parts else [*chat, result]
    if parts and message.text:
        parts.append({"type": "text", "text": message.text})
    return [*chat, {"role": "user", "content": parts or message.text}]


def assistant_message(reply: Reply, call: Call | None, place: int) -> dict[str, Any]:
    if reply.message:
        return dict(reply.message)
    if call is None:
        return {"role": "assistant", "content": reply.text}
    function = {"name": call.name, "arguments": call.arguments}
    tool_call = {"id": f"call{place:05d}", "type": "function", "function": function}  # Mistral wants nine characters
    return {"role": "assistant", "content": "", "tool_calls": [tool_call]}


def estimate_tokens(chat: Chat) -> float:
    total = 0.0
    for message in chat:
        total += _TOKENS_AROUND_A_MESSAGE
        if "tool_calls" in message:
            total += _TOKENS_OF_A_CALL
        total += len(str(message.get("reasoning_content", ""))) / CHARACTERS_PER_TOKEN
        content = message["content"]
        if isinstance(content, str):
            content = [{"text": content}]
        for part in content:
            total += len(part["text"]) / CHARACTERS_PER_TOKEN if "text" in part else _TOKENS_OF_A_PICTURE
    return total
