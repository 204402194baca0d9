"""The policy gradient of a logged step, worked out from its episodes with none of the package's code."""

from collections import defaultdict
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def policy_gradient(model_folder, instructions, episodes, temperature):
    """GRPO's direction, for each weight of a model that sees one turn at a time."""
    rewards = defaultdict(list)
    for episode in episodes:
        rewards[episode["group"]].append(episode["reward"])
    weighted = []
    for episode in episodes:
        group = rewards[episode["group"]]
        advantage = (episode["reward"] - fmean(group)) / (stdev(group) + 1e-6)
        weighted.append((episode, [advantage] * len(episode["turns"])))
    return gradient(model_folder, instructions, weighted, temperature)[0]


def gradient(model_folder, instructions, weighted_episodes, temperature):
    """Of the replies' log-probs, each times its turn's weight. Also return the number of their tokens."""
    tokenizer, model = AutoTokenizer.from_pretrained(model_folder), AutoModelForCausalLM.from_pretrained(model_folder)
    tokens = 0
    for episode, weights in weighted_episodes:
        for turn, weight in zip(episode["turns"], weights, strict=True):
            message = f"Mission: {episode['mission']}\n{turn['observation']}"
            chat = [{"role": "system", "content": instructions}, {"role": "user", "content": message}]
            prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
            reply = tokenizer.encode(turn["reply"]) + ([] if turn["cut_off"] else [tokenizer.eos_token_id])
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            log_probs = (logits / temperature).log_softmax(-1)
            (weight * log_probs[range(len(reply)), reply].sum()).backward()
            tokens += len(reply)
    return {name: weight.grad for name, weight in model.named_parameters()}, tokens
