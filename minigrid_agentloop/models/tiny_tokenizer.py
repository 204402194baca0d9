"""The tiny model's tokenizer and chat template and, if it sees, its processor."""

from typing import Any

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import MAX_SIDE
from minigrid_agentloop.episode.prompts import PromptFormat, heading
from minigrid_agentloop.episode.types import Episode

_END = "<|end|>"
PICTURE_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "{% if loop.first and tools %}{% for tool in tools %} {{ tool.function.name }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The pieces that may become single tokens. Tokens decide the speed, so stock phrases count as one word.
_PIECES = (
    r"turn left|turn right|go forward|Complete the mission\.|Mission: (?:go to |pick up |open |put )?(?:the|a)\b"
    r"|\n?wall [^\n]*|(?:Facing|Carrying) \w+\. |In front:"
    r"|\n?a wall [^\n]*|You carry a|(?: and)? \d+ steps? \w+| next to (?:the|a)\b| after you pick up (?:the|a)\b"
    r"|go to|pick up|put next to|: go to[^\n]*|\n-|\n?(?:Done so far|You carry|Other skills):| \([a-z, ]+\)"
    r'|\{"name": "\w+", "arguments": \{(?:\}\}|"thing": ")|"\}\}'
    r"|Legend:|,? (?:\.\. empty|\?\? unseen|## wall|[<>^v]{2} you)|[ \n](?:\.\.|\?\?|##|~~|[<>^]{2})"
    r"|,? \d+ (?:ahead|left|right)|[ \n]?\w+\.?|\W"
)


def make_tokenizer(episodes: list[Episode], settings: Settings) -> Any:
    """A byte-level BPE, so any text can be encoded, with merges for what these levels say."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    wording = PromptFormat(settings)
    sees = settings.tiny.sees
    attempts = [attempt for episode in episodes for attempt in episode.attempts]
    texts = [f"{wording.for_level(attempt.level_rules).instructions}\n{heading(attempt)}" for attempt in attempts]
    texts += [f" {tool['function']['name']}" for tool in wording.tools]
    texts += [text for attempt in attempts for turn in attempt.turns for text in (turn.observation, turn.reply.text)]
    texts += [attempt.rewrite.request for attempt in attempts if attempt.rewrite]
    special = [_END, "<|system|>", "<|user|>", "<|assistant|>"]
    if wording.tools:
        special.append("<|tool|>")
    if sees:
        special += PICTURE_TOKENS.values()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if wording.tools:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    for_text = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE
    )
    return _processor(for_text, settings) if sees else for_text


def _processor(tokenizer: Any, settings: Settings) -> Any:
    """Four patches make one cell of the grid, and one token."""
    pictures = transformers.Qwen2VLImageProcessor(
        patch_size=settings.env.tile_size // 2,
        size={"shortest_edge": settings.env.tile_size**2, "longest_edge": MAX_SIDE**2},
        image_mean=[0.2] * 3,
        image_std=[0.25] * 3,
    )
    if settings.tiny.architecture == "qwen3_vl":
        kind = transformers.Qwen3VLProcessor
        videos = transformers.Qwen3VLVideoProcessor()
    else:
        kind = transformers.Qwen2_5_VLProcessor
        videos = transformers.Qwen2VLVideoProcessor()
    return kind(pictures, tokenizer, videos, chat_template=_CHAT_TEMPLATE)
