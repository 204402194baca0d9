"""What the model sees. One growing sequence until a limit; then a new one that starts with the last few turns."""

import json
import math
from collections import deque
from dataclasses import dataclass, field, replace

from minigrid_agentloop.episode.answers import without_thoughts
from minigrid_agentloop.episode.messages import BLANK, Chat, assistant_message, estimate_tokens, with_message
from minigrid_agentloop.episode.prompts import CHARACTERS_PER_TOKEN, PromptFormat, heading
from minigrid_agentloop.episode.types import Episode, Message, Reply
from minigrid_agentloop.errors import EpisodeError

_MARGIN = 1.1  # over an endpoint's own count, for text that is denser than what it has counted


@dataclass(slots=True)
class Conversation:
    """What becomes one sequence, from the instructions on. Without a tokenizer it has no ids."""

    messages: Chat
    token_ids: list[int]
    # Each reply that was given here, with its position in `token_ids`.
    replies: list[tuple[int, Reply]] = field(default_factory=list)
    # Each picture, with a position that is after the reply before it, and not after the picture.
    pictures: list[tuple[int, bytes]] = field(default_factory=list)
    last_text: str = ""  # of the last message


class PromptTooLong(EpisodeError):
    def __init__(self, needed: int, limit: int, key: str = "minigrid.context.max_tokens") -> None:
        super().__init__(
            f"One turn needs {needed} tokens, with its instructions, notebook, mission and observation, but "
            f"{key} is {limit}. Set it to {needed} or more."
        )
        self.needed = needed


class Context:
    """The conversations of one episode. Call `begin` for each attempt, and then `show` and `add_reply` in turn."""

    def __init__(self, prompt_format: PromptFormat) -> None:
        self._usual_format = prompt_format
        self._format = prompt_format
        self._codec = prompt_format.codec
        self._limits = prompt_format.context
        self._recent: deque[tuple[Message, Reply]] = deque(maxlen=self._limits.keep_turns)
        self._heading = ""
        self._message = Message("")
        self._called: str | None = None  # the tool whose result comes next
        self._reply_budget = 0
        self._tokens_per_estimated = 1.0
        self._tokens_of_tools = 0.0
        self._conversation = Conversation([], [])

    def begin(self, attempt: Episode) -> None:
        self._format = self._usual_format.for_level(attempt.level_rules)
        self._codec = self._format.codec
        self._tokens_of_tools = sum(len(json.dumps(tool)) for tool in self._format.tools) / CHARACTERS_PER_TOKEN
        self._heading = heading(attempt)
        if not attempt.continues:
            self._recent.clear()
            self._conversation = Conversation([], [])

    def show(self, observation: str, reply_budget: int | None = None, picture: bytes | None = None) -> Conversation:
        """Add an observation, and return the conversation that now ends in a prompt for the reply to it."""
        text = observation.strip()
        usual_budget = self._format.settings.reply_budget
        if not self._codec:
            text = text if text or picture else BLANK
            reply_budget = max(reply_budget or 0, usual_budget)  # an endpoint is never given less than the usual
        self._message = Message(text, picture, tool=self._called)
        self._reply_budget = reply_budget or usual_budget
        if not self._extend():
            self._conversation = self._start_conversation()
        return self._conversation

    def add_reply(self, reply: Reply) -> None:
        conversation = self._conversation
        conversation.replies.append((len(conversation.token_ids), reply))
        if self._codec:
            conversation.token_ids += self._codec.reply_ids(reply)
        else:
            if reply.usage and reply.usage[0]:
                self._tokens_per_estimated = _MARGIN * reply.usage[0] / self._estimate(conversation.messages)
            reply = replace(reply, text=without_thoughts(reply.text) or BLANK)  # as a template would trim its history
        message = assistant_message(reply, self._format.call_in(reply), len(conversation.messages))
        conversation.messages.append(message)
        self._recent.append((self._message, reply))
        self._called = message["tool_calls"][0]["function"]["name"] if "tool_calls" in message else None

    @property
    def _room_for_prompt(self) -> int:
        return self._limits.max_tokens - self._reply_budget

    def _estimate(self, messages: Chat) -> float:
        return self._tokens_of_tools + estimate_tokens(messages)

    def _fits_by_estimate(self, messages: Chat) -> bool:
        return self._tokens_per_estimated * self._estimate(messages) <= self._room_for_prompt

    def _extend(self) -> bool:
        conversation = self._conversation
        message = self._message
        if not conversation.replies or len(conversation.replies) == self._limits.max_turns:
            return False
        messages = with_message(conversation.messages, message)
        start = len(conversation.token_ids)
        if self._codec:
            ids = self._codec.continuation(conversation.token_ids[-1], message)
            length = len(conversation.token_ids) + len(ids)
            response = length - conversation.replies[0][0] + self._reply_budget
            if length > self._room_for_prompt or response > (self._limits.max_response_tokens or math.inf):
                return False
            conversation.token_ids += ids
        elif not self._fits_by_estimate(messages):
            return False
        conversation.messages = messages
        conversation.last_text = message.text
        if message.picture:
            conversation.pictures.append((start, message.picture))
        return True

    def _start_conversation(self) -> Conversation:
        recent = list(self._recent)
        limits = self._limits
        room = min(self._room_for_prompt, limits.max_prompt_tokens or limits.max_tokens)
        for dropped in range(len(recent) + 1):
            conversation = self._conversation_after(recent[dropped:])
            if self._codec and len(conversation.token_ids) <= room:
                return conversation
            if not self._codec and self._fits_by_estimate(conversation.messages):
                return conversation
        if not self._codec:
            return conversation  # an estimate is no ground for an error
        if len(conversation.token_ids) <= self._room_for_prompt:
            raise PromptTooLong(len(conversation.token_ids), room, "data.max_prompt_length")
        raise PromptTooLong(len(conversation.token_ids) + self._reply_budget, limits.max_tokens)

    def _conversation_after(self, kept: list[tuple[Message, Reply]]) -> Conversation:
        shown = [*(message for message, _ in kept), self._message]
        shown[0] = Message((self._heading + shown[0].text).strip(), shown[0].picture)  # no call comes before it
        earlier = [(message, reply) for message, (_, reply) in zip(shown, kept, strict=False)]
        messages: Chat = [{"role": "system", "content": self._format.instructions}]
        for message, reply in earlier:
            messages = with_message(messages, message)
            messages.append(assistant_message(reply, self._format.call_in(reply), len(messages)))
        ids = self._codec.opening(self._format.instructions, earlier, shown[-1]) if self._codec else []
        pictures = [(0, message.picture) for message in shown if message.picture]
        return Conversation(with_message(messages, shown[-1]), ids, pictures=pictures, last_text=shown[-1].text)
