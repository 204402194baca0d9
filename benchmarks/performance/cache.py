"""The tokens that vLLM prefills in a validation whose episodes do not all fit its cache, by vLLM's own count."""

import tempfile
from collections.abc import Iterator

from benchmarks.performance.load import Row
from tests.support.forking import forked_workers
from tests.support.runs import Run
from tests.support.vllm import TINY_REHEARSAL, least_prefill

EPISODES, TURNS, CACHE_TOKENS = 48, 32, 9216  # as in `l40s`, the cache holds about a fifth of them at full length
SETTINGS = [
    *(f"minigrid.rows.val={EPISODES}", f"minigrid.episode.max_turns={TURNS}", "minigrid.context.max_tokens=1024"),
    f"+actor_rollout_ref.rollout.engine_kwargs.vllm.num_gpu_blocks_override={CACHE_TOKENS // 16}",
    *("trainer.total_training_steps=1", "trainer.test_freq=-1", "minigrid.episode.train_max_turns=1"),
]


def measure() -> Iterator[Row]:
    with forked_workers() as quick_start:
        all_at_once, bounded = _prefill(quick_start, f"minigrid.max_open_episodes={EPISODES}"), _prefill(quick_start)
    yield (
        f"Tokens prefilled by vLLM for {EPISODES} validation episodes of {TURNS} turns, in a cache of {CACHE_TOKENS:,}",
        f"all episodes at once: {all_at_once}",
        bounded,
    )


def _prefill(*overrides: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(folder, *TINY_REHEARSAL, *overrides, launcher="grpo_l40s.sh", sizes=SETTINGS)
        run.finish()
        prefilled, least = run.metrics[0]["val/prefilled_tokens"], least_prefill(run, step=0)
    return f"{prefilled:,}, {prefilled / least:.2f} times the least possible ({least:,})"
