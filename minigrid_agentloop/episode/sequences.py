"""The one function from an episode to the sequences that a model is trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrid_agentloop.episode.chat import ChatCodec
from minigrid_agentloop.episode.context import Context, Conversation
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Episode, Reply


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """The response runs from the first trained reply to the last. `mask` is 1 on those; elsewhere `logprobs` is 0."""

    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    logprobs: list[float]
    # Under constrained choice: the place of a token in the response, and the ids among which it was drawn.
    allowed_ids: list[tuple[int, Sequence[int]]] = field(default_factory=list)
    pictures: list[bytes] = field(default_factory=list)  # one for each run of placeholders
    vision_inputs: Mapping[str, Any] = field(
        default_factory=dict
    )  # their pixels and positions, once a trainer has them


def to_sequences(episode: Episode, prompt_format: PromptFormat) -> list[TokenSequence]:
    """Walk the turns through the context that `play` uses, so that each reply follows the prompt it answered."""
    codec = prompt_format.require_codec()
    return [_mark_replies(each, codec) for each in conversations_of(episode, Context(prompt_format))]


def next_prompt_of(episode: Episode, prompt_format: PromptFormat) -> TokenSequence:
    """For a critic: the prompt of the turn that would have come, as a sequence that trains nothing."""
    context = Context(prompt_format)
    conversations_of(episode, context)
    prompt_ids = context.show(episode.final_observation).token_ids
    return TokenSequence(prompt_ids, prompt_format.require_codec().stop_ids[:1], [0], [0.0])


def conversations_of(episode: Episode, context: Context) -> list[Conversation]:
    """Those that hold a trained reply."""
    conversations = []
    for attempt in episode.attempts:
        context.begin(attempt)
        for text, picture, reply, budget in _exchanges(attempt):
            conversation = context.show(text, budget, picture)
            if not conversation.replies:
                conversations.append(conversation)
            context.add_reply(reply)
    return [each for each in conversations if any(reply.trained for _, reply in each.replies)]


def _exchanges(attempt: Episode) -> Iterator[tuple[str, bytes | None, Reply, int | None]]:
    """Each message's text and picture, its reply, and the reply's budget where that is not the usual one."""
    for turn in attempt.turns:
        yield turn.observation, turn.picture, turn.reply, None
    if attempt.rewrite:
        yield attempt.rewrite.request, None, attempt.rewrite.reply, attempt.rewrite.budget


def _mark_replies(conversation: Conversation, codec: ChatCodec) -> TokenSequence:
    ids = conversation.token_ids
    mask = [0] * len(ids)
    logprobs = [0.0] * len(ids)
    trained = [(start, reply) for start, reply in conversation.replies if reply.trained]
    first = trained[0][0]
    allowed_ids: list[tuple[int, Sequence[int]]] = []
    for start, reply in trained:
        end = start + len(codec.reply_ids(reply))
        mask[start:end] = [1] * (end - start)
        if reply.logprobs is not None:
            logprobs[start:end] = reply.logprobs
        allowed_ids += enumerate(reply.allowed_ids or (), start - first)
    pictures = [picture for position, picture in conversation.pictures if position < end]
    return TokenSequence(ids[:first], ids[first:end], mask[first:end], logprobs[first:end], allowed_ids, pictures)
