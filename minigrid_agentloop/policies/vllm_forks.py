"""One request to vLLM for forks of a constrained choice that follow each other, such as `turn` and then ` left`.

A request has one list of allowed tokens for all its positions, so it is given those of all these forks. A token that is
legal where it was drawn is kept, and its log-prob is renormalized. Any other is replaced by a draw among the legal
ones, and ends the reply. With legal mass Z, a legal token t then has the probability

    p(t) + (1 - Z) p(t) / Z = p(t) / Z

which is what a request for each fork gives it.
"""

from collections.abc import AsyncIterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from minigrid_agentloop.episode.chat import refuse_nan
from minigrid_agentloop.policies.constrained import FORKS, Drawn, Forks, Ids


async def generate_along_forks(engine: Any, prompt: Any, sampling_params: Any, **options: Any) -> AsyncIterator[Any]:
    """As the engine's `generate`. A request for one allowed token may name the forks ahead in its `extra_args`."""
    params = sampling_params
    forks: Forks = (params.extra_args or {}).pop(FORKS, {})
    allowed = sorted({token for tokens in forks.values() for token in tokens})
    is_truncated = params.top_p < 1 or params.top_k > 0  # it would then be among the wrong tokens
    follows_forks = len(forks) > 1 and len(allowed) <= engine.model_config.max_logprobs and not is_truncated
    if follows_forks:
        last = {token for ids, tokens in forks.items() for token in tokens if (*ids, token) not in forks}
        params.stop_token_ids = [*params.stop_token_ids, *last]  # what comes after these has no rival
        params.allowed_token_ids = allowed
        params.max_tokens = max(map(len, forks)) + 1
        params.logprobs = len(allowed)

    async for result in engine.generate(prompt, params, **options):
        if follows_forks and result.finished and result.outputs:
            result.outputs = [_made_legal(result.outputs[0], forks, params)]
        yield result


def _made_legal(output: Any, forks: Forks, params: Any) -> Any:
    if output.finish_reason == "abort":  # verl would go on from the middle, with the forks of the start
        return replace(output, token_ids=[], logprobs=[])
    tables = [{token: entry.logprob for token, entry in table.items()} for table in output.logprobs]
    chance = Random(params.seed) if params.temperature else None
    legal = keep_legal(list(zip(output.token_ids, tables, strict=True)), forks, chance)
    logprobs = []
    for (_, table), entries in zip(legal, output.logprobs, strict=False):
        logprobs.append({token: replace(entries[token], logprob=value) for token, value in table.items()})
    return replace(output, token_ids=[token for token, _ in legal], logprobs=logprobs)


def keep_legal(drawn: list[Drawn], forks: Forks, chance: Random | None) -> list[Drawn]:
    """Without `chance`, the choice is greedy."""
    kept: list[Drawn] = []
    ids: Ids = ()
    for token, among_all in drawn:
        refuse_nan(among_all.values())
        legal = forks[ids]
        logprobs = np.array([among_all[each] for each in legal])
        logprobs -= np.logaddexp.reduce(logprobs)
        table = dict(zip(legal, logprobs.tolist(), strict=True))
        if token not in legal:
            other = chance.choices(legal, np.exp(logprobs).tolist())[0] if chance else legal[logprobs.argmax()]
            return [*kept, (other, table)]
        kept.append((token, table))
        ids += (token,)
    return kept
