"""A conversation that grows token by token.

Rendering the history again each turn would decode and re-encode sampled tokens. So only what is new is encoded, with
the glue that the model's chat template would put around it.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from PIL import Image

from minigrid_agentloop.episode.answers import is_thought_marker
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.template import Glue, Template, is_processor
from minigrid_agentloop.episode.tools import only_call
from minigrid_agentloop.episode.types import Call, Message, Reply
from minigrid_agentloop.errors import ConfigError, RunError

_THINK_END = "</think>"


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
        self._template = Template(tokenizer, template_kwargs)
        self._has_tools = "tools" in template_kwargs
        self.processor: Any = tokenizer if pictures else None
        if is_processor(tokenizer):
            tokenizer = tokenizer.tokenizer
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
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
        self.write_call = lru_cache(maxsize=1024)(self._write_call)
        self._placeholders = lru_cache(maxsize=16)(self._expand_placeholder)
        self._learn_glue()
        self.stop_ids: list[int] = sorted({self.end_id, tokenizer.eos_token_id, *end_ids} - {None})

        # The marks of a thought and of a call are the model's to write. A parser must see them, even if special.
        a_call = self.write_call(Call("go_to", '{"thing": "key"}')) if self._has_tools else ""
        own = ["<think>", _THINK_END, *(token for token in self._control if token in a_call)]
        self._own_marks = re.compile(f"({'|'.join(map(re.escape, own))})")
        self._unseen = {
            token_id
            for token_id, token in added.items()
            if token.special and token.content not in own and not is_thought_marker(token.content)
        }

    def opening(self, instructions: str, earlier: Sequence[tuple[Message, Reply]], message: Message) -> list[int]:
        """Encode a prompt from its start: the instructions, earlier turns, and the message to answer."""
        ids: list[int] = []
        for shown, reply in [*earlier, (message, None)]:
            glue = self._glue_of(shown)
            if ids:
                pieces = [self._with_picture(glue.after_reply, shown)]
            else:
                pieces = [glue.before_system, instructions, self._with_picture(glue.before_first_message, shown)]
            ending = glue.before_earlier_reply if reply else glue.before_reply
            ids += self._encode(*pieces, glue.escaped(shown.text), ending)
            if reply:
                ids += self._as_history(self.reply_ids(reply))
        return ids

    def continuation(self, last_id: int, message: Message) -> list[int]:
        """Encode what lies between one reply and the next, closing the first if it was cut off."""
        glue = self._glue_of(message)
        ids = self._encode(self._with_picture(glue.after_reply, message), glue.escaped(message.text), glue.before_reply)
        return list(ids[ids.index(self.end_id) + 1 :] if last_id == self.end_id else ids)

    def reply_ids(self, reply: Reply) -> Sequence[int]:
        """Return the sampled ids, or for a policy that gives only text, the ids that a model would have to sample."""
        if reply.token_ids is not None:
            return reply.token_ids
        text = reply.text.removeprefix(self._opened_thought)
        call = only_call(reply) if self._has_tools else None
        if call:
            thought, thought_end, _ = text.rpartition(_THINK_END)
            text = self.write_call(call)
            if thought_end:
                text = f"{thought}{thought_end}\n\n{text}"
        if self._opened_thought and "think>" not in reply.text and not reply.cut_off:
            text = f"{_THINK_END}\n\n{text}"  # the prompt has opened a thought, and an answer belongs after it
        if reply.cut_off:
            return list(self.written_ids(text))
        return [*self.written_ids(text), self.end_id]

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
        written = token_ids[:-1] if ended else token_ids
        text = self.tokenizer.decode([token for token in written if token not in self._unseen])
        return Reply(self._opened_thought + text, cut_off=not ended, token_ids=token_ids, logprobs=logprobs)

    def _learn_glue(self) -> None:
        plain = self._template.user_glue(with_picture=False)
        closers = [token for token in self._encode(plain.after_reply) if token in self._control.values()]
        if not closers:
            raise ConfigError("This model's chat template ends a reply with no special token. Use a chat model.")
        self.end_id: int = closers[0]
        self._end_token = self.tokenizer.convert_ids_to_tokens(self.end_id)
        self._opened_thought = "<think>" if plain.before_reply.rstrip().endswith("<think>") else ""
        self._dropped_thought_end = None if self._template.keeps_thoughts() else self._control.get(_THINK_END)

        self._glue = {(False, False): plain}  # by whether a message is a tool's result, and has a picture
        if self.processor:
            self._glue[False, True] = self._template.user_glue(with_picture=True)
        if self._has_tools:
            for _, with_picture in list(self._glue):
                self._glue[True, with_picture] = self._template.tool_glue(with_picture, self._end_token)
        for (_, with_picture), glue in self._glue.items():
            if with_picture and glue.after_reply.count(self.processor.image_token) != 1:
                raise ConfigError(
                    "This model's chat template does not put a picture into each kind of message. Give another with "
                    "actor_rollout_ref.model.custom_chat_template, or set minigrid.prompt.format=action."
                )

    def _glue_of(self, message: Message) -> Glue:
        return self._glue[message.is_tool_result, message.picture is not None]

    def _write_call(self, call: Call) -> str:
        return self._template.write_call(call, self._glue[False, False], self._end_token)

    def _with_picture(self, glue: str, message: Message) -> str:
        if message.picture is None:
            return glue
        return glue.replace(self.processor.image_token, self._placeholders(open_picture(message.picture).size))

    def _expand_placeholder(self, size: tuple[int, int]) -> str:
        """What the processor makes of one placeholder, which depends on the picture's size alone."""
        inputs = self.processor(
            text=[self.processor.image_token], images=[Image.new("RGB", size)], add_special_tokens=False
        )
        return self.tokenizer.decode(inputs["input_ids"][0])

    def _as_history(self, ids: Sequence[int]) -> list[int]:
        """Trim an earlier reply as the template would, by slicing its ids."""
        kept = list(ids)
        if kept and kept[-1] in self.stop_ids:
            kept.pop()
        if self._dropped_thought_end in kept:
            kept = kept[len(kept) - kept[::-1].index(self._dropped_thought_end) :]
            while kept and not self.tokenizer.decode(kept[:1]).strip("\n"):
                del kept[0]
        return kept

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
