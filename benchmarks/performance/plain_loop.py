"""What a verl user would write: an agent loop made of verl's helpers and OpenEnv's client, and nothing of ours.

It takes its wording and its limits from our config, so that both loops play the same episodes.
"""

from typing import Any
from uuid import uuid4

from openenv import GenericEnvClient
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.prompts import PromptFormat

INSTRUCTIONS, REPLY_TOKENS = PromptFormat(Settings()).instructions, Settings().prompt.reply_budget


class PlainLoop(AgentLoopBase):
    """One sequence for an episode."""

    def __init__(self, hf_model_type: str, **given: Any) -> None:
        super().__init__(hf_model_type="llama", **given)  # verl's builder for Qwen needs Qwen's own tokenizer

    async def run(self, sampling_params: dict[str, Any], extra_info: dict[str, Any], **_: Any) -> Any:
        settings, request_id, mask, logprobs = self.config.minigrid, uuid4().hex, [], []
        cap = {"max_steps": settings.env.max_steps} if settings.env.max_steps else {}
        turns = 0
        async with GenericEnvClient(base_url=settings.env.url) as env:
            result = await env.reset(seed=extra_info["seed"], level=extra_info["level"], **cap)
            first = f"Mission: {result.observation['mission']}\n{result.observation['text']}"
            messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": first}]
            ids = prompt = await self.ct_build_initial_tokens(messages)
            while True:
                params = sampling_params | {"max_tokens": REPLY_TOKENS}
                output = await self.server_manager.generate(request_id, prompt_ids=ids, sampling_params=params)
                turns += 1
                merged, mask, logprobs = await self.ct_merge_assistant_token(
                    ids, output.token_ids, mask, logprobs, output.log_probs
                )
                reply = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
                result = await env.step({"command": next((each for each in COMMANDS if each in reply), "done")})
                if result.done or turns == settings.episode.max_turns:
                    break
                before = [*messages, {"role": "assistant", "content": reply}]
                messages = [*before, {"role": "user", "content": result.observation["text"]}]
                merged, mask, logprobs = await self.ct_merge_context_msg(
                    before, messages, merged.token_ids, mask, logprobs
                )
                ids = merged.token_ids
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=merged.token_ids[len(prompt) :],
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=result.reward,
            num_turns=turns,
            metrics={},
            extra_fields=output.extra_fields | {"reward_extra_info": {}},
        )
