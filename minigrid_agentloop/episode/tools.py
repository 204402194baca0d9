"""The actions as tools: their declarations, the way between a command and a call, and reading a call."""

import json
import re
from collections.abc import Callable
from typing import Any

from minigrid_agentloop.episode.answers import without_thoughts
from minigrid_agentloop.episode.parsing import parse_skill
from minigrid_agentloop.episode.types import Call, Reply

MOVES = {
    "turn_left": "Turn left on the spot.",
    "turn_right": "Turn right on the spot.",
    "go_forward": "Move one cell forward.",
    "pickup": "Take the object in front.",
    "drop": "Put what you carry on the cell in front.",
    "toggle": "Open or shut the door in front, or open a box.",
    "done": "Do nothing, or say that you have arrived.",
}
_SKILLS_WITH_A_THING = {
    "go_to": "Stand facing a thing, or step onto a goal.",
    "pick_up": "Pick up a thing.",
    "open": "Open a door or a box.",
    "put_next_to": "Put what you carry beside a thing.",
}
SKILLS = {
    "explore": "Walk on until something new comes into view.",
    "drop": "Put what you carry out of the way.",
    **_SKILLS_WITH_A_THING,
}
_THING = {"thing": {"type": "string", "description": "As it is listed, such as: red ball 2"}}
_TAGGED = re.compile(r"<tool_call>([^<]*)</tool_call>")

# These stand for a name and an argument in a call that a template is asked to write.
ANY_TOOL = "any_tool_name"
_ANY_THING = "any_thing_name"
_TAG = r"<[^<>]+>|\[[A-Z_]+\]"


def declare(descriptions: dict[str, str]) -> list[dict[str, Any]]:
    """In the form that chat templates and OpenAI's API both take."""
    tools = []
    for name, description in descriptions.items():
        properties = _THING if name in _SKILLS_WITH_A_THING else {}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": description, "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def call_for(command: str) -> Call:
    for name in _SKILLS_WITH_A_THING:
        verb = name.replace("_", " ") + " "
        if command.startswith(verb):
            return Call(name, json.dumps({"thing": command.removeprefix(verb)}))
    return Call(command.replace(" ", "_"))


def command_of(call: Call) -> str | None:
    """None unless the tool is one of ours, and has just its own arguments."""
    verb = call.name.replace("_", " ")
    arguments = _json_object(call.arguments)
    if call.name in (*MOVES, "explore") and arguments == {}:
        return verb
    if call.name in _SKILLS_WITH_A_THING and arguments and arguments.keys() == _THING.keys():
        return parse_skill(f"{verb} {' '.join(str(arguments['thing']).split())}")
    return None


def only_call(reply: Reply) -> Call | None:
    """The call of a reply that holds exactly one, with an object for its arguments."""
    calls = _COMMON.read(reply.text) if reply.calls is None else reply.calls
    return calls[0] if len(calls) == 1 and _json_object(calls[0].arguments) is not None else None


def write_call(call: Call) -> str:
    """As it is logged for a policy that has no chat template here."""
    return f'<tool_call>{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}</tool_call>'


def call_with(name: str, arguments: Any) -> Call:
    """Arguments come as an object or as its JSON, and their absence in several spellings."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Call(name, "{}" if text.strip() in ("", "null", "[]", '""') else text)


class CallSyntax:
    """Reads calls the way that `write` writes them, whatever the spaces and quotes. Calls in JSON are read too."""

    def __init__(self, write: Callable[[Call], str]) -> None:
        self.samples = [write(Call(ANY_TOOL, json.dumps({"thing": _ANY_THING}))), write(Call(ANY_TOOL))]
        self._patterns = [_pattern_for(sample.strip()) for sample in self.samples]
        self._tags = {tag for sample in self.samples for tag in re.findall(_TAG, sample)}

    def read(self, reply: str) -> tuple[Call, ...]:
        """None at all where one is broken, since the others alone are not what was meant."""
        text = without_thoughts(reply)
        calls = _read_json_calls(text)
        if calls:
            return calls
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                if match[0].strip() != match["name"]:  # a bare word is no call
                    arguments = {"thing": match["thing"].strip()} if "thing" in pattern.groupindex else {}
                    calls += (call_with(match["name"], arguments),)
            text = pattern.sub("", text)
        return () if any(tag in text for tag in self._tags) else calls


def _pattern_for(sample: str) -> re.Pattern[str]:
    """A call is whole without the tag that opens it, and at the reply's end also without the one that closes it."""
    opening = re.match(_TAG, sample)
    opens = opening[0] if opening and ANY_TOOL not in opening[0] else ""
    closing = re.search(rf"(?:{_TAG})\Z", sample)
    closes = closing[0] if closing else ""
    parts = [f"(?:{re.escape(opens)})?"]
    for piece in re.findall(r"\w+|\S", sample.removeprefix(opens).removesuffix(closes)):
        if piece == ANY_TOOL:
            is_named = any("<name>" in part for part in parts)
            parts.append("(?P=name)" if is_named else r"\b(?P<name>\w{1,64}+)")
        elif piece == _ANY_THING:
            parts.append(r"""(?P<thing>[^<>"'\n]{1,100}+)""")
        else:
            parts.append("[\"']" if piece in "\"'" else re.escape(piece))
    parts.append(rf"(?:{re.escape(closes)}|\Z)")
    return re.compile(r"\s{0,32}+".join(parts))


def _read_json_calls(text: str) -> tuple[Call, ...]:
    """Calls as `write_call` writes them, or one that is the whole text, as Llama 3 writes it."""
    calls = []
    for piece in _TAGGED.findall(text) or [text]:
        fields = _json_object(piece) or {}
        if isinstance(fields.get("name"), str):
            calls.append(call_with(fields["name"], fields.get("arguments", fields.get("parameters"))))
    return tuple(calls)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _write_in_xml(call: Call) -> str:
    """As Qwen3-Coder and Qwen3.5 do. An endpoint passes this on as text where its own parser has missed it."""
    parameters = [f"<parameter={name}>{value}</parameter>" for name, value in json.loads(call.arguments).items()]
    return f"<tool_call><function={call.name}>{''.join(parameters)}</function></tool_call>"


_COMMON = CallSyntax(_write_in_xml)
