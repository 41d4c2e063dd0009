"""PPO with a value head, GAE and KL-shaped rewards. TRL's GRPOTrainer samples and scores.

python examples/train_ppo.py   # generated additions, and a verifier
python examples/train_ppo.py --dataset_name prompts.jsonl --reward_model_name_or_path RUN
"""

import random
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import trl
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize, pad

import data
import fastalign as fa
import toy_data
from fastalign import signals
from fastalign.integrations import hf


@dataclass
class Flags(toy_data.RewardFlags):
    reward_model_name_or_path: str | None = None  # in place of the verifier
    gamma: float = 1.0  # the discount
    lam: float = 0.95  # GAE's λ
    vf_coef: float = 0.1  # the weight of the value loss
    sft_weight: float = 0.0  # of a cross-entropy term
    sft_dataset_name: str | None = None  # its demonstrations; --dataset_name by default


class Trainer(toy_data.Sampler):
    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Tensor:
        args, flags, labels = self.args, self.flags, inputs["completion_ids"]
        (logprobs, entropy, values), mask = self.score(model, inputs), inputs["completion_mask"]
        old, old_values, advantages, returns = inputs["targets"][:, : labels.shape[1]].unbind(2)
        parts = args.world_size * (args.steps_per_generation if self.model.training else 1)
        live = {"mask": mask, "normalizer": inputs["num_items_in_batch"] / parts}
        options = {"old_logprobs": old, "entropy_coef": args.entropy_coef, "dual_clip": args.delta}
        options |= {"epsilon": args.epsilon, "epsilon_high": args.epsilon_high, **live}
        actor = fa.ppo_loss(fa.TokenStats(logprobs, entropy), labels, advantages, **options)
        critic = fa.ppo_value_loss(values, labels, returns, old_values=old_values, **live)
        toy_data.log(self, actor.metrics | critic.metrics)
        loss = actor.loss + flags.vf_coef * critic.loss
        if flags.sft_weight:
            batch = toy_data.collate(random.choices(self.taught, k=len(labels)), args.device)
            nll, _ = fa.sft_loss(hf.token_logprobs(model, **batch), batch["labels"])
            loss = loss + flags.sft_weight * nll
        return loss / (self.current_gradient_accumulation_steps if self.model.training else 1)

    def score(self, model: Any, batch: data.Row) -> Any:
        """Each sampled token's log-prob and entropy, and the value of the state before it."""
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
        seen = torch.cat([batch["prompt_mask"], mask := batch["completion_mask"]], 1)
        return self._get_per_token_logps_and_entropies(model, ids, seen, mask.shape[1])

    def _get_per_token_logps_and_entropies(self, model: Any, *batch: Any, **_: Any) -> Any:
        (ids, seen, count), found = batch, []  # TRL calls this for the reference.
        for rows in torch.arange(len(ids)).split(self.args.per_device_train_batch_size):
            mask = pad(seen[rows, -count:], (ids.shape[1] - count, 0))
            options = {"attention_mask": seen[rows], "temperature": self.temperature}
            stats: Any = hf.token_stats(model, ids[rows], ids[rows], mask=mask, **options)
            # The norm makes the head's step size the same for every model.
            hidden = normalize(stats.hidden.float(), dim=-1) * stats.hidden.shape[-1] ** 0.5
            values = self.model.value_head(hidden)[..., 0].roll(1, 1)
            found.append(torch.stack([stats.logprobs, stats.entropy, values])[..., -count:])
        return torch.cat(found, 1).unbind()

    @torch.no_grad()
    def _generate_and_score_completions(self, prompts: list[data.Row]) -> data.Row:
        batch, flags = super()._generate_and_score_completions(prompts), self.flags
        old, _, values = self.score(self.model, batch)
        mask, reference = batch["completion_mask"], batch.get("ref_per_token_logps", old)
        scores = self.rewards.chunk(self.args.world_size)[self.args.process_index]
        rewards = signals.kl_shaped_rewards(scores, old, reference, mask, kl_coef=self.beta)
        advantages, returns = signals.gae(rewards, values, mask, gamma=flags.gamma, lam=flags.lam)
        advantages = signals.whiten(advantages, mask, process_group=torch.distributed.group.WORLD)
        return {**batch, "targets": torch.stack([old, values, advantages, returns], 2)}

    def _save(self, folder: str, state_dict: Any = None) -> None:
        weights = self.model.state_dict() if state_dict is None else state_dict
        head = {x.split(".")[1]: weights.pop(x) for x in list(weights) if "value_head." in x}
        super()._save(folder, weights)
        if head and self.args.should_save:
            save_file(head, f"{folder}/value_head.safetensors")


def rated(score: Any, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    return [score(prompt + reply) for prompt, reply in zip(prompts, completions, strict=True)]


def main(argv: list[str]) -> None:
    defaults: data.Row = {"learning_rate": 1e-5, "beta": 0.02, "per_device_train_batch_size": 16}
    defaults |= {"steps_per_generation": 2, "num_generations": 2}
    defaults["unused"] = "use_vllm loss_type importance_sampling_level scale_rewards"
    flags, config = toy_data.parse(Flags, trl.GRPOConfig, argv, steps=48, **defaults)
    config.num_generations, config.ddp_find_unused_parameters = 1, False  # Values are the baseline.
    name = flags.reward_model_name_or_path
    score = name and toy_data.reward_model(flags, name, config.device)
    task = toy_data.task(flags, config, *[partial(rated, score)] if name else [])
    trainer = Trainer(args=config, **task, **data.load_model(flags))
    if flags.sft_weight:
        source = replace(flags, dataset_name=flags.sft_dataset_name or flags.dataset_name)
        trainer.taught = data.read(source, config, data.REPLY, toy_data.sums())["train_dataset"]
    head = torch.nn.Linear(trainer.model.get_output_embeddings().in_features, 1).to(config.device)
    start = {name: torch.zeros_like(x) for name, x in head.state_dict().items()}
    sharded = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not flags.use_peft)
    resume = not sharded and config.resume_from_checkpoint  # Their own checkpoints hold the head.
    head.load_state_dict(load_file(f"{resume}/value_head.safetensors") if resume else start)
    trainer.flags, trainer.model.value_head = flags, head
    toy_data.train(trainer, "reward", "accuracy", "value/loss")


if __name__ == "__main__":
    main(sys.argv[1:])
