"""Which part of a reply is its answer. Models mark that by tags, channels, JSON or a call, and think around it.

Every pattern here takes time in step with the text's length.
"""

import re
from dataclasses import dataclass

_THOUGHT_TAG = "think|thinking|thoughts?|reasoning|analysis|reflection|scratchpad|seed:think"
_THOUGHT_MARKER = re.compile(
    rf"(?P<opens><(?:{_THOUGHT_TAG})>|\[think\]|<\|channel>|<\|channel\|>analysis|<\|start_thinking\|>)"
    rf"|</(?:{_THOUGHT_TAG})>|\[/think\]|<channel\|>|<\|channel\|>final<\|message\|>|assistantfinal|<\|end_thinking\|>",
    re.IGNORECASE,
)
_OTHER_SPEAKER = re.compile(r"\[?/inst\b|<\|(?:user|im_start)\|>|<start_of_turn>|\b(?:observation|user) ?:")
_TAGGED = re.compile(
    r"<(?:action|answer|command)s?>([^<]*)</(?:action|answer|command)s?>"
    r"|<\|action\|>([^<]*)(?:</?\|/?(?:end|action)\|>|\Z)"
    r"|\\boxed\{(?:\\text\{)?([^{}]*)\}"
)
_VALUE = r"""(\[[^\[\]]*\]|\\?"[^"\\]*\\?"|'[^']*')"""
_KEY = "actions?|commands?|answer|move"
# As JSON, also inside a string, as an endpoint gives a call's arguments; or as a keyword argument.
_ARGUMENT = re.compile(rf"""(?:["'](?:{_KEY})\\?["']\s*:|[(,] ?(?:{_KEY}) ?=)\s*{_VALUE}""")
_TOOL_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')


@dataclass(frozen=True)
class Answer:
    text: str
    before: str = ""
    after: str = ""


def has_thought_marker(text: str) -> bool:
    return bool(_THOUGHT_MARKER.search(text))


def open_thought(text: str) -> str:
    """The mark that opens a thought which `text` leaves unclosed, if there is one."""
    markers = list(_THOUGHT_MARKER.finditer(text))
    return markers[-1][0] if markers and markers[-1]["opens"] else ""


def split_thought(text: str) -> tuple[str, str]:
    """All up to the last end of a thought, with the blank lines after it, and the rest."""
    ends = [marker.end() for marker in _THOUGHT_MARKER.finditer(text) if not marker["opens"]]
    if not ends:
        return "", text
    answer = text[ends[-1] :].lstrip("\n")
    return text[: len(text) - len(answer)], answer


def thought_in(marked: str) -> str:
    return _THOUGHT_MARKER.sub("", marked).strip()


def without_thoughts(reply: str) -> str:
    """A thought that is never closed runs to the end. One that was never opened began in the prompt."""
    kept: list[str] = []
    start: int | None = 0  # None inside a thought
    for marker in _THOUGHT_MARKER.finditer(reply):
        if not marker["opens"]:
            if start is not None:
                kept.clear()
            start = marker.end()
        elif start is not None:
            kept.append(reply[start : marker.start()])
            start = None
    if start is not None:
        kept.append(reply[start:])
    return "\n".join(kept).strip()


def own_turn(text: str, answered_at: int) -> str:
    """A model that does not stop goes on to imagine the next observation, and its reply to that."""
    other = _OTHER_SPEAKER.search(text, answered_at)
    return text[: other.start()] if other else text


def marked_answer(text: str) -> Answer | None:
    """What a lowercase text sets apart as its answer. Several commands come back as several lines."""
    for find in (_tagged, _arguments, _tool_names):
        answer = find(text)
        if answer:
            return answer
    return None


def _tagged(text: str) -> Answer | None:
    """The last tag counts, with those that stand directly before it."""
    first = _TAGGED.search(text)
    if not first:
        return None
    text = own_turn(text, first.end())
    run: list[re.Match[str]] = []
    for tag in _TAGGED.finditer(text):
        if run and text[run[-1].end() : tag.start()].strip(" \n,;"):
            run.clear()
        run.append(tag)
    lines = ["".join(part or "" for part in tag.groups()) for tag in run]
    return Answer("\n".join(lines), text[: run[0].start()], text[run[-1].end() :])


def _arguments(text: str) -> Answer | None:
    found = list(_ARGUMENT.finditer(text))
    if not found:
        return None
    return Answer("\n".join(each[1].replace("\\", "") for each in found), before=text[: found[0].start()])


def _tool_names(text: str) -> Answer | None:
    """Where each command is a tool of its own."""
    if '"arguments"' not in text and '"parameters"' not in text:
        return None
    names = _TOOL_NAME.findall(text)
    return Answer("\n".join(names)) if names else None
