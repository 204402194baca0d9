"""A conversation that grows token by token.

Rendering the history again each turn would decode and re-encode sampled tokens. So only what is new is encoded, with
the glue that the model's chat template would put around it.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Any

from PIL import Image

from minigrid_agentloop.episode.answers import (
    has_thought_marker,
    open_thought,
    split_thought,
    thought_in,
    without_thoughts,
)
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.template import FIX, Glue, Template, is_processor, no_tools
from minigrid_agentloop.episode.tools import ANY_TOOL, CallSyntax, call_for, command_of, only_call
from minigrid_agentloop.episode.types import Message, Reply
from minigrid_agentloop.errors import ConfigError, RunError, one_line


class ChatCodec:
    """Encodes the parts of a conversation that the model did not write, exactly as its template would."""

    def __init__(
        self, tokenizer: Any, template_kwargs: Mapping[str, Any], end_ids: Sequence[int] = (), pictures: bool = False
    ) -> None:
        """For `pictures`, `tokenizer` is the model's processor. `end_ids` end a reply too, beside the template's."""
        if pictures and not is_processor(tokenizer):
            raise ConfigError(
                "This view has pictures, and the model reads only text. Choose a vision model, such as "
                "Qwen/Qwen3-VL-4B-Instruct, or set minigrid.env.view=text or grid."
            )
        self.processor: Any = tokenizer if pictures else None
        self.tokenizer = tokenizer.tokenizer if is_processor(tokenizer) else tokenizer
        added = self.tokenizer.added_tokens_decoder
        # Qwen3's <think> and <tool_call> steer the model, though they are not flagged as special.
        self._control = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        if "<|channel|>" in self._control:
            raise ConfigError(
                "This model's chat template is Harmony's, which splits a reply into several messages, so its turns "
                "cannot be joined exactly. Use another model, or evaluate this one with minigrid.eval.policy=openai."
            )
        self._control_starts = re.compile(f"(?={'|'.join(map(re.escape, self._control)) or '(?!)'})")
        self._encode = lru_cache(maxsize=8192)(self._encode_pieces)
        self._placeholders = lru_cache(maxsize=16)(self._expand_placeholder)

        template = Template(tokenizer, template_kwargs, self._control)
        has_tools = "tools" in template_kwargs
        self.may_think = template.may_think
        self._marks = template.marks
        self._keeps_thoughts = template.keeps_thoughts()
        self._glue = self._learn_glue(template, has_tools)  # by whether a message is a tool's result, and has a picture
        self.write_call = lru_cache(maxsize=1024)(template.write_call)
        self._keeps_calls = has_tools and template.keeps_calls_as_sampled()
        self._calls = CallSyntax(self.write_call) if has_tools else None
        self.end_id: int = self._control[self._glue[False, False].end_token]
        ends = [self._control[glue.end_token] for glue in self._glue.values()]
        self.stop_ids: list[int] = sorted({*ends, self.tokenizer.eos_token_id, *end_ids} - {None})

        # The marks within a reply are the model's to write. The reader must see them, even if they are special.
        within = " ".join([*astuple(self._marks), *(self._calls.samples if self._calls else ())])
        own = [token for token in self._control if token in within or has_thought_marker(token)]
        self._own_marks = re.compile(f"({'|'.join(map(re.escape, own)) or '(?!)'})")
        self._unseen = {token_id for token_id, token in added.items() if token.special and token.content not in own}
        self._check_reading(template)

    def opening(self, instructions: str, earlier: Sequence[tuple[Message, Reply]], message: Message) -> list[int]:
        """Encode a prompt from its start: the instructions, earlier turns, and the message to answer."""
        ids: list[int] = []
        turns = [*earlier, (message, None)]
        last_from_user = max(place for place, (shown, _) in enumerate(turns) if shown.tool is None)
        for place, (shown, reply) in enumerate(turns):
            glue = self._glue_of(shown)
            pieces = [glue.after_reply] if ids else [glue.before_system, instructions, glue.before_first_message]
            written = self._without_end(self.reply_ids(reply)) if reply else []
            ending = glue.before_reply
            is_kept = self._keeps_calls and place >= last_from_user
            if reply and not is_kept and (answer := self._as_history(written)) is not None:
                written = answer
                ending = glue.before_earlier_reply
            ids += self._encode(*pieces, glue.escaped(shown.text), ending)
            ids += written
        return ids

    def continuation(self, last_id: int, message: Message) -> list[int]:
        """Encode what lies between one reply and the next, closing the first if it was cut off."""
        glue = self._glue_of(message)
        ids = self._encode(glue.after_reply, glue.escaped(message.text), glue.before_reply)
        end_id = self._control[glue.end_token]
        return list(ids[ids.index(end_id) + 1 :] if last_id == end_id else ids)

    def reply_ids(self, reply: Reply) -> Sequence[int]:
        """Return the sampled ids, or for a policy that gives only text, the ids that a model would have to sample."""
        if reply.token_ids is not None:
            return reply.token_ids
        call = only_call(reply) if self._calls else None
        ids = self.written_ids(self._marks.write(reply.text, self.write_call(call) if call else None))
        if reply.cut_off:
            return list(ids)
        glue = self._glue[call is not None, False]
        footer = glue.after_reply.partition(glue.end_token)[0]
        return [*ids, *self._encode(footer), self._control[glue.end_token]]

    def written_ids(self, text: str) -> Sequence[int]:
        """The ids of a text that is the model's own."""
        return self._encode("", *self._own_marks.split(text))

    def with_single_placeholders(self, ids: Sequence[int], pictures: Iterable[bytes]) -> list[int]:
        """For vLLM, which expands each picture's placeholder itself."""
        single = list(ids)
        start = 0
        for picture in pictures:
            run = list(self._encode(self._placeholders(open_picture(picture).size)))
            while single[start : start + len(run)] != run:
                start = single.index(run[0], start + 1)
            single[start : start + len(run)] = self._encode(self.processor.image_token)
            start += 1
        return single

    def decode_reply(self, token_ids: Sequence[int], logprobs: Sequence[float] | None = None) -> Reply:
        """Add to sampled ids the text that the parser and the logs need. The text is never encoded again."""
        refuse_nan(logprobs or ())
        ended = token_ids[-1] in self.stop_ids
        text = self._plain_text(token_ids[:-1] if ended else token_ids)
        calls = self._calls.read(text) if self._calls else None
        return Reply(text, cut_off=not ended, token_ids=token_ids, logprobs=logprobs, calls=calls)

    def _plain_text(self, ids: Sequence[int]) -> str:
        return self._marks.read(self.tokenizer.decode([token for token in ids if token not in self._unseen]))

    def _learn_glue(self, template: Template, has_tools: bool) -> dict[tuple[bool, bool], Glue]:
        glues = {}
        for with_picture in (False, True) if self.processor else (False,):
            glues[False, with_picture] = template.user_glue(with_picture)
            if has_tools:
                glues[True, with_picture] = template.tool_glue(with_picture)
        for (_, with_picture), glue in glues.items():
            if with_picture and glue.after_reply.count(self.processor.image_token) != 1:
                raise no_tools("does not put a picture into each kind of message")
        return glues

    def _check_reading(self, template: Template) -> None:
        """A reply that is just as the template has it must be read right, or our mistake would be the model's score."""
        answer = "turn left"
        ours = [self.reply_ids(Reply(text)) for text in (answer, f"<think>drop</think>{answer}")]
        theirs = [template.write_reply(answer), template.write_reply(answer, thought="drop")]
        for ids in [*ours, *(self._encode(text) for text in theirs if text)]:
            if without_thoughts(self._as_sampled(ids).text) != answer:
                raise ConfigError(
                    f"This model's chat template writes the reply `{answer}` as {self._quoted(ids)}, which would be "
                    f"misread. {FIX}, or evaluate the model with minigrid.eval.policy=openai."
                )
        for command in (answer, "go to red key") if self._calls else ():
            ids = self.reply_ids(Reply("", calls=(call_for(command),)))
            if [command_of(call) for call in self._as_sampled(ids).calls or ()] != [command]:
                raise no_tools(f"writes a call as {self._quoted(ids)}, which would be misread")

    def _as_sampled(self, ids: Sequence[int]) -> Reply:
        return self.decode_reply([*takewhile(lambda token: token not in self.stop_ids, ids), self.end_id])

    def _quoted(self, ids: Sequence[int]) -> str:
        return f"`{one_line(self.tokenizer.decode(list(ids)), 120)}`"

    def _glue_of(self, message: Message) -> Glue:
        """With the tool's name and the picture's placeholders filled in."""
        glue = self._glue[message.tool is not None, message.picture is not None]
        if message.tool is not None:
            glue = glue.filled(ANY_TOOL, re.sub(r"\W", "_", message.tool))  # the model's words must not become glue
        if message.picture is not None:
            glue = glue.filled(self.processor.image_token, self._placeholders(open_picture(message.picture).size))
        return glue

    def _expand_placeholder(self, size: tuple[int, int]) -> str:
        """What the processor makes of one placeholder, which depends on the picture's size alone."""
        inputs = self.processor(
            text=[self.processor.image_token], images=[Image.new("RGB", size)], add_special_tokens=False
        )
        return self.tokenizer.decode(inputs["input_ids"][0])

    def _without_end(self, reply_ids: Sequence[int]) -> list[int]:
        ids = list(reply_ids)
        if ids and ids[-1] in self.stop_ids:
            ids.pop()
        footer = list(self._encode(self._marks.footer))
        return ids[: -len(footer)] if footer and ids[-len(footer) :] == footer else ids

    def _as_history(self, ids: list[int]) -> list[int] | None:
        """An earlier reply's ids without its thought. None where a thought stays, as it was sampled."""
        text = self._plain_text(ids)
        thought = split_thought(text)[0].rstrip()
        if open_thought(text) or (self._keeps_thoughts and thought_in(thought)):
            return None
        if not thought:
            return ids
        # The mark that ends a thought may be several tokens.
        end = bisect_left(range(len(ids)), True, key=lambda end: self._plain_text(ids[:end]).startswith(thought))
        return list(dropwhile(lambda token: not self.tokenizer.decode([token]).strip("\n"), ids[end:]))

    def _encode_pieces(self, *pieces: str) -> tuple[int, ...]:
        """Encode glue, text, glue, ... as one string, cut inside any control token that a text spells out."""
        chunks = [""]
        for index, piece in enumerate(pieces):
            start = 0
            if index % 2:
                for match in self._control_starts.finditer(piece):
                    chunks[-1] += piece[start : match.start() + 1]
                    chunks.append("")
                    start = match.start() + 1
            chunks[-1] += piece[start:]
        return tuple(token for chunk in chunks for token in self.tokenizer.encode(chunk, add_special_tokens=False))


def refuse_nan(logprobs: Iterable[float]) -> None:
    if any(map(math.isnan, logprobs)):
        raise RunError("The model's output is not finite. Its weights hold a NaN, or overflow in this precision.")
