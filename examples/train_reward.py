"""A Bradley–Terry reward model on TRL's RewardTrainer, for train_dpo.py and train_ppo.py."""

import sys
from typing import Any

import trl

import data
import fastalign as fa
import toy_data


class Trainer(trl.RewardTrainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        margin = inputs.pop("margin", None)
        outputs = model(**inputs, use_cache=False)
        rewards, center = outputs.logits[:, 0].float(), self.args.center_rewards_coefficient or 0.0
        loss, metrics = fa.reward_loss(rewards, margin=margin, center_rewards_coefficient=center)
        toy_data.log(self, metrics)
        return (loss, outputs) if return_outputs else loss


def main(argv: list[str]) -> None:
    def margin(row: data.Row, new: data.Row) -> None:  # what the chosen side must win by
        new["margin"] = float(data.take(row, "margin") or 0)

    defaults = {"learning_rate": 5e-5, "center_rewards_coefficient": 0.01}
    flags, config = toy_data.parse(toy_data.Flags, trl.RewardConfig, argv, steps=40, **defaults)
    flags.lora_task_type = "SEQ_CLS"
    sets = data.read(flags, config, data.PAIR, toy_data.sums(), margin)
    trainer = Trainer(args=config, **sets, **data.load_model(flags, reward=True))
    toy_data.train(trainer, "loss", "accuracy")


if __name__ == "__main__":
    main(sys.argv[1:])
