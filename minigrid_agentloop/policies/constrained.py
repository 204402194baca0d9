"""Constrained choice: a reply is one of the legal actions, drawn token by token.

The actions' tokens form a tree. At each fork the sampler is asked for one token among those that go on, which any
sampler can do, and between forks there is nothing to ask. A sampler may also go on through the forks that directly
follow. The reply records what was allowed, so that the trainer can take its log-probs under the same limit.
"""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache

from minigrid_agentloop.episode.chat import refuse_nan
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.errors import RunError

LEAST_PROBABILITY = 0.001  # less likely actions are not logged, and so cost no request
Ids = tuple[int, ...]
Drawn = tuple[int, dict[int, float]]  # a token, and the log-probs that the sampler tells: at least that token's
Forks = dict[Ids, list[int]]  # by the tokens drawn so far in a request, those that may follow
Draw = Callable[[list[int], Forks], Awaitable[list[Drawn]]]  # from the ids so far, to one token or more
FORKS = "minigrid_forks"  # their key in the `extra_args` of a request to vLLM


async def choose(prompt: Prompt, prompt_format: PromptFormat, draw: Draw) -> Reply:
    actions, branches = _tree_of(prompt.choices, prompt_format)
    longest = max(actions, key=len)
    if len(longest) > prompt_format.settings.reply_budget:
        raise RunError(f"`{actions[longest]}` takes {len(longest)} tokens. Raise minigrid.prompt.max_reply_tokens.")
    tree = _Tree(prompt.token_ids, actions, branches, draw)

    ids: Ids = ()
    logprobs = []
    allowed = []
    while ids not in actions:
        token, table = await tree.step(ids)
        logprobs.append(table[token])
        allowed.append(tree.branches[ids])
        ids += (token,)
    reply = prompt_format.require_codec().decode_reply(list(ids), logprobs)
    probabilities = await tree.probabilities((), 1.0) | {actions[ids]: math.exp(sum(logprobs))}
    return replace(reply, allowed_ids=allowed, probabilities=probabilities)


def as_chosen(reply: Reply, prompt: Prompt, prompt_format: PromptFormat) -> list[list[int]] | None:
    """For each token of a written reply, those among which it would have been drawn. None if it is no choice."""
    actions, branches = _tree_of(prompt.choices, prompt_format)
    ids = tuple(prompt_format.require_codec().reply_ids(reply))
    if ids not in actions:
        return None
    return [branches[ids[:place]] for place in range(len(ids))]


@lru_cache(maxsize=1024)
def _tree_of(choices: tuple[str, ...], prompt_format: PromptFormat) -> tuple[dict[Ids, str], dict[Ids, list[int]]]:
    """The actions by their ids, and the tokens that may follow each beginning."""
    codec = prompt_format.require_codec()
    actions = {tuple(codec.reply_ids(Reply(prompt_format.write_reply([action])))): action for action in choices}
    branches: dict[Ids, list[int]] = defaultdict(list)
    for ids in actions:
        for place, token in enumerate(ids):
            if token not in branches[ids[:place]]:
                branches[ids[:place]].append(token)
    return actions, dict(branches)


class _Tree:
    def __init__(
        self, prompt_ids: list[int], actions: dict[Ids, str], branches: dict[Ids, list[int]], draw: Draw
    ) -> None:
        self._prompt_ids = prompt_ids
        self._actions = actions
        self._draw = draw
        self._drawn: dict[Ids, Drawn] = {}
        self.branches = branches

    async def step(self, ids: Ids) -> Drawn:
        allowed = self.branches[ids]
        # A lone action's first token is still asked for, so that each reply has a version of the weights.
        if len(allowed) == 1 and (ids or len(self._actions) > 1):
            return allowed[0], {allowed[0]: 0.0}
        if ids not in self._drawn:
            place = ids
            for token, table in await self._draw([*self._prompt_ids, *ids], self._forks_from(ids)):
                refuse_nan(table.values())
                allowed = self.branches.get(place, [])
                if token not in allowed:
                    raise RunError("The sampler ignores allowed_token_ids. Set minigrid.prompt.constrained=false.")
                self._drawn[place] = token, {each: table[each] for each in allowed if each in table}
                place += (token,)
        return self._drawn[ids]

    def _forks_from(self, start: Ids, path: Ids = ()) -> Forks:
        """The fork at `start`, and those that follow it with no token between that has no rival."""
        forks = {path: self.branches[start + path]}
        for token in forks[path]:
            if len(self.branches.get((*start, *path, token), ())) > 1:
                forks |= self._forks_from(start, (*path, token))
        return forks

    async def probabilities(self, ids: Ids, so_far: float) -> dict[str, float]:
        """Of the actions that begin with `ids`, as far as the sampler tells them."""
        if so_far < LEAST_PROBABILITY:
            return {}
        if ids in self._actions:
            return {self._actions[ids]: so_far}
        found: dict[str, float] = {}
        for token, logprob in (await self.step(ids))[1].items():
            found |= await self.probabilities((*ids, token), so_far * math.exp(logprob))
        return found
