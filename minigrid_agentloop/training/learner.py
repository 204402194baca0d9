"""The passes of a batch through verl's training workers: old log-probs, reference, critic and update."""

from dataclasses import replace
from typing import Any

import numpy as np
import ray
import torch
import transfer_queue as tq
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.utils.metric import reduce_metrics
from verl.utils.py_functional import rename_dict

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.training.batch import PARTITION, Batch, Column
from minigrid_agentloop.training.samples import Sample
from minigrid_agentloop.training.signals import COMPUTED_TOKENS, IMITATED, ROW, SCORES, SHARE_PREFIXES, SINGLE_PASS

_FOR_THE_MODEL = ["input_ids", "position_ids", "multi_modal_inputs", "loss_mask"]
_FOR_THE_LOSS = [
    *("prompts", "responses", "response_mask", "advantages", ROW, IMITATED),
    *("old_log_probs", "rollout_log_probs", "rollout_is_weights", "ref_log_prob"),
]


class Learner:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._config = trainer.config
        self._temperature = self._config.actor_rollout_ref.rollout.temperature
        self._inputs = list(_FOR_THE_MODEL)
        if settings.prompt.constrained:
            self._inputs.append("extra_fields")  # the ids among which each token was drawn
        self._for_the_actor = {"temperature": self._temperature, SHARE_PREFIXES: settings.share_prefixes}

    def log_probs(self, batch: Batch) -> list[Column]:
        """Under the present weights, with the entropies."""
        meta = batch.select(self._inputs, compute_loss=False, calculate_entropy=True, **self._for_the_actor)
        self._trainer.actor_rollout_wg.compute_log_prob(meta)
        return batch.read("log_probs", "entropy")

    def reference_log_probs(self, batch: Batch) -> Column:
        meta = batch.select(self._inputs, compute_loss=False, calculate_entropy=False, **self._for_the_actor)
        if self._trainer.ref_in_actor:
            meta.extra_info["no_lora_adapter"] = True
            self._trainer.actor_rollout_wg.compute_log_prob(meta)
        else:
            self._trainer.ref_policy_wg.compute_ref_log_prob(meta)
        return batch.read("log_probs")[0]

    def values(self, batch: Batch) -> Column:
        meta = batch.select(_FOR_THE_MODEL, compute_loss=False, temperature=self._temperature)
        ray.get(self._trainer.critic_wg.infer_batch(meta).futures)
        return batch.read("values")[0]

    def next_values(self, samples: list[Sample]) -> list[float]:
        """For each episode, the value of the turn that would have come if a turn cap had not cut it, or else 0."""
        prompts = {}
        for sample in samples:
            if sample.rollout.next_prompt:
                prompts[sample] = Sample(replace(sample.rollout, sequences=[sample.rollout.next_prompt]), group=None)
        if not prompts:
            return [0.0] * len(samples)
        trainer = self._trainer
        batch = Batch(list(prompts.values()), trainer.global_steps)
        batch.store()
        batch.meta = upsample_batch_to_divisible_size(
            batch.meta, trainer.critic_wg.world_size, trainer.tokenizer.eos_token_id
        )
        values = self.values(batch)
        tq.kv_clear(keys=batch.meta.keys, partition_id=PARTITION)
        by_sample = {sample: values[batch.keys[prompt][0]].item() for sample, prompt in prompts.items()}
        return [by_sample.get(sample, 0.0) for sample in samples]

    def update_critic(self, batch: Batch, metrics: dict[str, Any]) -> None:
        columns = [*_FOR_THE_MODEL, "prompts", "responses", "response_mask", "values", "returns"]
        meta = batch.select(columns, temperature=self._temperature, **self._mini_batches(self._config.critic))
        _report("critic", self._trainer.critic_wg.train_mini_batch(meta).get()["metrics"], metrics)

    def update_actor(self, batch: Batch, is_single_pass: bool, metrics: dict[str, Any]) -> list[Column]:
        """In a single pass the update also gives what `log_probs` would have."""
        actor = self._config.actor_rollout_ref.actor
        options = self._for_the_actor | self._mini_batches(actor)
        options[SINGLE_PASS] = is_single_pass
        options["calculate_entropy"] = actor.calculate_entropy or actor.entropy_coeff != 0
        meta = batch.select(self._inputs + _FOR_THE_LOSS, **options)
        reported = self._trainer.actor_rollout_wg.update_actor(meta)["metrics"]

        # verl skips a step whose gradient is not finite.
        metrics["train/optimizer_steps"] = int(np.isfinite(reported["grad_norm"]).sum())
        if COMPUTED_TOKENS in reported:
            metrics["train/computed_tokens"] = sum(reported.pop(COMPUTED_TOKENS))
        log_probs: Column = {}
        entropies: Column = {}
        for row, scores in reported.pop(SCORES, ()):
            key = batch.numbered_keys[row]
            if key in batch.masks:  # or else it is padding
                log_probs[key] = batch.on_trained_tokens(key, torch.tensor(scores[:, 0]))
                entropies[key] = batch.on_trained_tokens(key, torch.tensor(scores[:, 1]))
        _report("actor", reported, metrics)
        return [log_probs, entropies]

    def _mini_batches(self, role: Any) -> dict[str, Any]:
        """verl's trainer gives their size, so more sequences would mean more optimizer steps. We give their number."""
        return {
            "num_mini_batch": self._config.data.train_batch_size // role.ppo_mini_batch_size,
            "global_batch_size": role.ppo_mini_batch_size * self._config.actor_rollout_ref.rollout.n,
            "epochs": role.ppo_epochs,
            "seed": role.data_loader_seed,
            "dataloader_kwargs": {"shuffle": role.shuffle},
        }


def _report(role: str, reported: dict[str, Any], metrics: dict[str, Any]) -> None:
    renamed = rename_dict(reported, f"{role}/")
    renamed[f"perf/mfu/{role}"] = renamed.pop(f"{role}/mfu")
    metrics.update(reduce_metrics(renamed))
