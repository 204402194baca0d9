"""The actions as tools: their declarations, and the way between a command and a call."""

import json
import re
from typing import Any

from minigrid_agentloop.episode.answers import without_thoughts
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
        return f"{verb} {' '.join(str(arguments['thing']).lower().split())}"
    return None


def only_call(reply: Reply) -> Call | None:
    """The call of a reply that holds exactly one, with an object for its arguments."""
    calls = read_json_calls(without_thoughts(reply.text)) if reply.calls is None else reply.calls
    return calls[0] if len(calls) == 1 and _json_object(calls[0].arguments) is not None else None


def write_call(call: Call) -> str:
    """As it is logged for a policy that has no chat template here."""
    return f'<tool_call>{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}</tool_call>'


def read_json_calls(text: str) -> tuple[Call, ...]:
    """Calls as `write_call` writes them, or one that is the whole text, as Llama 3 writes it."""
    calls = []
    for piece in _TAGGED.findall(text) or [text]:
        fields = _json_object(piece) or {}
        if isinstance(fields.get("name"), str):
            calls.append(Call(fields["name"], json.dumps(fields.get("arguments", fields.get("parameters", {})))))
    return tuple(calls)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
