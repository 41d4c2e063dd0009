"""Supervised fine-tuning on TRL's SFTTrainer: the stage before a reward model, DPO or PPO."""

import sys
from typing import Any

import trl
from torch import Tensor

import data
import fastalign as fa
import toy_data
from fastalign.integrations import hf


class Trainer(trl.SFTTrainer):
    def compute_loss(self, model: Any, inputs: Any, **step: Any) -> Tensor:
        args, count = self.args, step.get("num_items_in_batch")
        experts: data.Row = {"output_router_logits": True} if self.aux_loss_enabled else {}
        outputs = ["mean_logprobs"] if args.label_smoothing_factor else []
        stats = hf.token_stats(model, **inputs, **experts, outputs=outputs)
        if count is not None and args.average_tokens_across_devices:
            count = count / self.accelerator.num_processes  # since their gradients are averaged
        options = {"loss_type": args.loss_type, "label_smoothing": args.label_smoothing_factor}
        loss, _ = fa.sft_loss(stats, inputs["labels"], normalizer=count, **options)
        if experts:
            parts = self.current_gradient_accumulation_steps if count and self.model.training else 1
            loss = loss + self.router_aux_loss_coef * stats.aux_loss / parts
        return loss


def main(argv: list[str]) -> None:
    defaults = {"learning_rate": 5e-5, "per_device_train_batch_size": 16}
    flags, config = toy_data.parse(toy_data.Flags, trl.SFTConfig, argv, steps=20, **defaults)
    sets = data.read(flags, config, data.REPLY, toy_data.sums())
    # Where a reply has several turns, those of the user and of tools are only read.
    if "tools" in sets["train_dataset"].features:
        config.assistant_only_loss |= max(map(len, sets["train_dataset"]["completion"])) > 1
    toy_data.train(Trainer(args=config, **sets, **data.load_model(flags)), "loss")


if __name__ == "__main__":
    main(sys.argv[1:])
