"""What the tests with real vLLM share."""

import sys
from importlib.util import find_spec

import pytest

from minigrid_agentloop import read_episodes
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.storage.run_folder import read_run
from tests.support.forking import stand_in_of
from tests.support.runs import Run

TINY_REHEARSAL = ("--rehearse", "minigrid.tiny.architecture=qwen3")  # whichever models the hub has
needs_vllm = pytest.mark.skipif(not find_spec("minigrid_vllm_on_cpu"), reason="run: bash launch/test.sh --rehearse")


def vllm_eval(folder, *overrides):
    """Start `eval` in a process of its own, since vLLM chooses its platform on import."""
    program = [
        stand_in_of(overrides) or sys.executable,
        "-m",
        "minigrid_agentloop",
        "eval",
        "minigrid.eval.policy=vllm",
    ]
    return Run(folder, *overrides, program=program, sizes=[]).started()


def least_prefill(run, step):
    """The tokens of a validation that no cache could spare: those not sampled, and each shared beginning once."""
    from transformers import AutoTokenizer

    settings = Settings.parse(read_run(run.out_dir)["minigrid"])
    tokenizer = AutoTokenizer.from_pretrained(run.out_dir / "tiny-model")
    prompt_format = PromptFormat(settings, tokenizer)
    tree, least = {}, 0
    for record, episode in zip(run.episodes, read_episodes(run.out_dir / "episodes.jsonl"), strict=True):
        for row in to_sequences(episode, prompt_format) if (record["step"], record["phase"]) == (step, "val") else ():
            node, sampled = tree, [0] * len(row.prompt_ids) + row.mask
            for token, was_sampled in zip(row.prompt_ids + row.response_ids, sampled, strict=True):
                least += token not in node and not was_sampled
                node = node.setdefault(token, {})
    return least
