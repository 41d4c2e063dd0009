"""GRPO on TRL's GRPOTrainer: sample a group of completions, and move towards the better ones.

python examples/train_grpo.py                              # generated additions, and a verifier
python examples/train_grpo.py --dataset_name gsm8k.jsonl   # question, answer
"""

import sys
from typing import Any

import torch
import trl

import data
import fastalign as fa
import toy_data
from fastalign.integrations.trl import patch


class Trainer(toy_data.Sampler):
    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
        args, labels, advantages = self.args, inputs["completion_ids"], inputs["advantages"]
        ids = torch.cat([inputs["prompt_ids"], labels], 1)
        seen = torch.cat([inputs["prompt_mask"], mask := inputs["completion_mask"]], 1)
        wanted = {"compute_entropy": True, "compute_aux_loss": self.aux_loss_enabled}
        wanted["sampling_mask"] = inputs.get("sampling_mask")  # what vLLM's top-k and top-p left
        score = self._get_per_token_logps_and_entropies  # patched: this is fastalign's head
        logprobs, entropy, aux_loss = score(model, ids, seen, mask.shape[1], **wanted)
        old = inputs.get("old_per_token_logps", logprobs.detach())
        options = {x: getattr(args, x) for x in ("epsilon", "epsilon_high", "entropy_coef")}
        options |= {"loss_type": args.loss_type, "dual_clip": args.delta, "kl_coef": args.beta}
        options["kl_ratio_correction"] = bool(args.beta and args.use_bias_correction_kl)
        options["level"] = "sequence" if args.importance_sampling_level == "sequence" else None
        if args.loss_type == "dr_grpo":
            options["max_completion_length"] = args.max_completion_length
        if args.loss_type == "sapo":
            options["sapo_temperatures"] = args.sapo_temperature_pos, args.sapo_temperature_neg
        if args.loss_type == "vespo":
            options["vespo_k"] = args.vespo_k_pos, args.vespo_k_neg
            options["vespo_lambda"] = args.vespo_lambda_pos, args.vespo_lambda_neg
        if args.use_vllm and args.vllm_importance_sampling_correction:
            level, mode = args.vllm_importance_sampling_mode.split("_")
            given = {"min_weight": args.vllm_importance_sampling_clip_min, "level": level}
            given |= {"max_weight": args.vllm_importance_sampling_clip_max, "mode": mode}
            drawn = inputs["sampling_per_token_logps"]
            options["weights"] = fa.signals.sampler_correction(old, drawn, mask, **given)
        if args.loss_type in ("dapo", "cispo", "vespo"):  # a mean over all the sampled tokens
            parts = args.world_size * (args.steps_per_generation if self.model.training else 1)
            options["normalizer"] = inputs["num_items_in_batch"].clamp(min=1) / parts
        stats = fa.TokenStats(logprobs, entropy if args.entropy_coef else entropy.detach())
        options |= {"old_logprobs": old, "reference": inputs.get("ref_per_token_logps")}
        loss, metrics = fa.grpo_loss(stats, labels, advantages, mask=mask, **options)
        toy_data.log(self, metrics)
        if self.aux_loss_enabled:
            loss = loss + self.router_aux_loss_coef * aux_loss
        return loss / (self.current_gradient_accumulation_steps if self.model.training else 1)


def main(argv: list[str]) -> None:
    defaults = {"learning_rate": 2e-5, "beta": 0.02, "per_device_train_batch_size": 32}
    flags, config = toy_data.parse(toy_data.RewardFlags, trl.GRPOConfig, argv, steps=24, **defaults)
    trainer = Trainer(args=config, **toy_data.task(flags, config), **data.load_model(flags))
    toy_data.train(patch(trainer), "reward", "accuracy", "completions/mean_length")


if __name__ == "__main__":
    main(sys.argv[1:])
