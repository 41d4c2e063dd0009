"""A Bradley–Terry reward model, for --reward-model in train_dpo.py and train_ppo.py.

python examples/train_reward.py --data pairs.jsonl
"""

from functools import partial

from torch import Tensor

import fastalign as fa
from plumbing import data, preferences
from plumbing.data import Group
from plumbing.models import RewardModel
from plumbing.options import Options, weight
from plumbing.tokens import Encoder
from plumbing.trainer import Metrics, Trainer


def main(argv: list[str] | None = None) -> None:
    options = Options("reward", __doc__, lr=5e-5, steps=40, batch_size=8, unit="pairs")
    options.add_argument("--center", type=weight, default=0.01, help="pulls the scores towards 0")
    args = options.parse(argv)
    encoder = Encoder(args, whole=True)
    train, held_out = data.pairs(args, encoder, scores=False)
    trainer = Trainer(args, RewardModel(args, encoder), shown=("loss", "accuracy", "margin"))

    def objective(pairs: list[Group], normalizer: float) -> tuple[Tensor, Metrics]:
        rewards = trainer.model(data.stack(pairs))
        margin = preferences.margins(pairs, "score", trainer.device)  # from a `margin` column
        return fa.reward_loss(
            rewards, margin=margin, center_rewards_coefficient=args.center, normalizer=normalizer
        )

    for pairs in trainer.steps(train, held_out, partial(trainer.measure, objective)):
        trainer.update(objective, pairs)


if __name__ == "__main__":
    main()
