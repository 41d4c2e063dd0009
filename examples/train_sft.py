"""Supervised fine-tuning: the first stage, before a reward model and DPO or PPO.

python examples/train_sft.py --data conversations.jsonl
"""

from torch import Tensor

import fastalign as fa
from plumbing import data
from plumbing.models import Policy
from plumbing.options import Options
from plumbing.samples import Sample
from plumbing.tokens import Encoder, count_tokens
from plumbing.trainer import Metrics, Trainer


def main(argv: list[str] | None = None) -> None:
    args = Options("sft", __doc__, lr=5e-5, steps=20, batch_size=16, unit="replies").parse(argv)
    encoder = Encoder(args)
    train, held_out = data.demonstrations(args, encoder)
    trainer = Trainer(args, Policy(args, encoder), shown=("loss",))

    def objective(samples: list[Sample], normalizer: float) -> tuple[Tensor, Metrics]:
        out = trainer.model(samples)
        return fa.sft_loss(out.stats, out.labels, normalizer=normalizer).loss, {}

    def evaluate(samples: list[Sample]) -> None:
        trainer.measure(objective, samples, count_tokens)

    for samples in trainer.steps(train, held_out, evaluate):
        trainer.update(objective, samples, count_tokens)


if __name__ == "__main__":
    main()
