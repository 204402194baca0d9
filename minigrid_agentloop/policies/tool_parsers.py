"""verl's parsers of tool calls, for every model that runs here, so that training and `eval` read a reply alike."""

from functools import lru_cache
from typing import Any

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema

from minigrid_agentloop.episode.answers import without_thoughts
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.tools import call_for, command_of, read_json_calls
from minigrid_agentloop.episode.types import Call
from minigrid_agentloop.errors import ConfigError, one_line

_PARSERS = ("hermes", "qwen3_coder", "llama3_json", "glm", "seed", "minimax", "kimi", "deepseek_v4")


@ToolParser.register("llama3_json")
class LlamaToolParser(ToolParser):
    """verl has none for Llama 3, whose whole reply is the call."""

    async def extract_tool_calls(self, responses_ids: list[int], tools: Any = None) -> tuple[str, list[FunctionCall]]:
        text = self.tokenizer.decode(responses_ids)
        calls = [FunctionCall(name=call.name, arguments=call.arguments) for call in read_json_calls(text)]
        return "" if calls else text, calls


class CallReader:
    """Uses the first parser that reads back a call which the model's template has written."""

    def __init__(self, prompt_format: PromptFormat) -> None:
        self._codec = prompt_format.require_codec()
        self._schemas = [OpenAIFunctionToolSchema.model_validate(tool) for tool in prompt_format.tools]
        self._parser: ToolParser | None = None

    async def read(self, reply_text: str) -> tuple[Call, ...]:
        return await self._read_with(await self.parser(), without_thoughts(reply_text))

    async def parser(self) -> ToolParser:
        if self._parser is None:
            self._parser = await self._choose_parser()
        return self._parser

    async def _choose_parser(self) -> ToolParser:
        takes_things = any(schema.function.parameters.properties for schema in self._schemas)
        command = "go to red key" if takes_things else "turn left"
        written = self._codec.write_call(call_for(command))
        tokenizer = self._codec.tokenizer
        for name in _PARSERS:
            parser = ToolParser.get_tool_parser(name, tokenizer)
            if [command_of(call) for call in await self._read_with(parser, written)] == [command]:
                return parser
        raise ConfigError(
            f"None of verl's tool parsers reads this model's calls, such as {one_line(written, 100)} "
            "Set minigrid.prompt.format=action."
        )

    async def _read_with(self, parser: ToolParser, text: str) -> tuple[Call, ...]:
        try:
            _, calls = await parser.extract_tool_calls(list(self._codec.written_ids(text)), self._schemas)
        except Exception:  # a broken call is the model's mistake, whatever a parser raises on it
            return ()
        return tuple(Call(call.name, call.arguments) for call in calls)


call_reader = lru_cache(maxsize=4)(CallReader)
