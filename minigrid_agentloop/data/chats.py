"""Demonstrations as chat JSONL, for TRL and for hosted fine-tuning."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.redraw import with_pictures
from minigrid_agentloop.episode.context import Context, Conversation
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import conversations_of
from minigrid_agentloop.files import rewriting_jsonl
from minigrid_agentloop.storage.run_folder import EPISODES

CHATS = "chat.jsonl"


def write_chats(out_dir: Path, settings: Settings) -> None:
    if not settings.demos.chat:
        return
    records_of = _as_messages if settings.demos.chat == "messages" else _as_prompts_and_completions
    prompt_format = PromptFormat(settings)
    with rewriting_jsonl(out_dir / CHATS) as keep:
        for episode in with_pictures((episode for _, episode in read_log(out_dir / EPISODES)), settings.env):
            tools = prompt_format.for_level(episode.level_rules).tools
            for conversation in conversations_of(episode, Context(prompt_format)):
                for record in records_of(conversation):
                    if tools:
                        record["tools"] = tools
                    keep(record)


def _trained_places(conversation: Conversation) -> list[int]:
    """Its own replies are its last ones. Those before them are history from the conversation before."""
    places = [place for place, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    own = places[-len(conversation.replies) :]
    return [place for place, (_, reply) in zip(own, conversation.replies, strict=True) if reply.trained]


def _as_messages(conversation: Conversation) -> Iterator[dict[str, Any]]:
    trained = _trained_places(conversation)
    messages: list[dict[str, Any]] = [dict(message) for message in conversation.messages[: trained[-1] + 1]]
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            message["weight"] = int(place in trained)
    yield {"messages": messages}


def _as_prompts_and_completions(conversation: Conversation) -> Iterator[dict[str, Any]]:
    for place in _trained_places(conversation):
        yield {"prompt": conversation.messages[:place], "completion": [conversation.messages[place]]}
