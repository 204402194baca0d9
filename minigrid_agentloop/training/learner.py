"""The passes of a batch through verl's training workers: old log-probs, reference, critic and update."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from verl.utils.metric import reduce_metrics
from verl.utils.py_functional import rename_dict

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.training.batch import Batch, Column
from minigrid_agentloop.training.samples import Sample
from minigrid_agentloop.training.signals import COMPUTED_TOKENS, SCORES, SHARE_PREFIXES, SINGLE_PASS


class Learner:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._config = trainer.config
        self._temperature = self._config.actor_rollout_ref.rollout.temperature
        self._for_the_actor = {"temperature": self._temperature, SHARE_PREFIXES: settings.share_prefixes}

    def log_probs(self, batch: Batch) -> tuple[Column, Column]:
        """Under the present weights, with the entropies."""
        data = batch.for_the_model(compute_loss=False, calculate_entropy=True, **self._for_the_actor)
        output = self._trainer.actor_rollout_wg.compute_log_prob(data)
        return batch.read(output["log_probs"]), batch.read(output["entropy"])

    def reference_log_probs(self, batch: Batch) -> Column:
        trainer = self._trainer
        options = {"compute_loss": False, "calculate_entropy": False, **self._for_the_actor}
        if trainer.ref_in_actor:
            output = trainer.actor_rollout_wg.compute_log_prob(batch.for_the_model(no_lora_adapter=True, **options))
        else:
            output = trainer.ref_policy_wg.compute_ref_log_prob(batch.for_the_model(**options))
        return batch.read(output["log_probs"])

    def values(self, batch: Batch) -> Column:
        data = batch.for_the_model(compute_loss=False, temperature=self._temperature)
        return batch.read(self._trainer.critic_wg.infer_batch(data).get()["values"])

    def next_values(self, samples: list[Sample]) -> list[float]:
        """For each episode, the value of the turn that would have come if a turn cap had not cut it, or else 0."""
        prompts = {}
        for sample in samples:
            if sample.rollout.next_prompt:
                prompts[sample] = Sample(replace(sample.rollout, sequences=[sample.rollout.next_prompt]), group=None)
        if not prompts:
            return [0.0] * len(samples)
        batch = Batch(list(prompts.values()))
        batch.deal(self._trainer.critic_wg.world_size, 1, self._trainer.tokenizer.eos_token_id)
        by_sample = dict(zip(prompts, self.values(batch)[:, 0].tolist(), strict=True))
        return [by_sample.get(sample, 0.0) for sample in samples]

    def update_critic(self, batch: Batch, metrics: dict[str, Any]) -> None:
        data = batch.for_the_loss(temperature=self._temperature, **self._mini_batches(self._config.critic))
        _report("critic", self._trainer.critic_wg.train_mini_batch(data).get()["metrics"], metrics)

    def update_actor(self, batch: Batch, is_single_pass: bool, metrics: dict[str, Any]) -> tuple[Column, Column] | None:
        """In a single pass the update also gives what `log_probs` would have."""
        actor = self._config.actor_rollout_ref.actor
        options = self._for_the_actor | self._mini_batches(actor)
        options[SINGLE_PASS] = is_single_pass
        options["calculate_entropy"] = actor.calculate_entropy or actor.entropy_coeff != 0
        reported = self._trainer.actor_rollout_wg.update_actor(batch.for_the_loss(**options))["metrics"]

        # verl skips a step whose gradient is not finite.
        metrics["train/optimizer_steps"] = int(np.isfinite(reported["grad_norm"]).sum())
        if COMPUTED_TOKENS in reported:
            metrics["train/computed_tokens"] = sum(reported.pop(COMPUTED_TOKENS))
        by_row = dict(reported.pop(SCORES, ()))
        _report("actor", reported, metrics)
        if not is_single_pass:
            return None
        scores = torch.from_numpy(np.concatenate([by_row[row] for row in range(len(batch.sequences))]))
        return batch.on_trained_tokens(scores[:, 0]), batch.on_trained_tokens(scores[:, 1])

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
