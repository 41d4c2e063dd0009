"""DPO with dynamic β: the larger a pair's score margin, the more the pair is trusted.

python examples/train_dpo.py                      # generated, scored pairs
python examples/train_dpo.py --data pairs.jsonl   # prompt, chosen, rejected[, score_chosen, ...]
"""

from argparse import Namespace

import torch
from torch import Tensor

import fastalign as fa
from plumbing import data, preferences
from plumbing.data import Group
from plumbing.models import Policy
from plumbing.options import Options, positive, weight
from plumbing.tokens import Encoder
from plumbing.trainer import Metrics, Trainer


def parse(argv: list[str] | None) -> Namespace:
    options = Options("dpo", __doc__, lr=1e-5, steps=40, batch_size=8, unit="pairs")
    add = options.add_argument_group("loss").add_argument
    add("--loss", default="sigmoid", help="a loss_type of dpo_loss")
    add("--beta", type=positive, default=0.1, help="β at a margin of 0")
    add("--beta-w", type=weight, default=0.5, help="β rises to (1 + w) β; 0 keeps it constant")
    add("--beta-k", type=positive, default=0.5, help="how fast β rises with the margin")
    add("--label-smoothing", type=weight, default=0.0, help="the share of flipped labels")
    add("--safety-weight", type=weight, default=0.0, help="λ, for a second margin")
    add("--reward-model", help="score the pairs with this model")
    add("--safety-model", help="take the second margin from this model")
    add("--precompute-reference", action="store_true", help="and keep no second model")
    args = options.parse(argv)
    if not args.safety_weight:
        options.refuse(args, "without --safety-weight", "safety_model")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    encoder = Encoder(args)
    train, held_out = data.pairs(args, encoder)
    policy = Policy(args, encoder)
    trainer = Trainer(args, policy, shown=("loss", "rewards/accuracies", "rewards/margins"))
    reference = preferences.prepare(trainer, policy, train + held_out)

    def objective(pairs: list[Group], normalizer: float) -> tuple[Tensor, Metrics]:
        samples = data.stack(pairs)
        ref_logprobs = reference(samples)
        out = trainer.model(samples)

        def loss_at(margins: list[float]) -> fa.LossOutput:
            margin = torch.tensor(margins, device=trainer.device)
            return fa.dpo_loss(
                out.stats,
                out.labels,
                ref_logprobs,
                beta=fa.DynamicBeta(margin, args.beta, args.beta_w, args.beta_k),
                loss_type=args.loss,
                label_smoothing=args.label_smoothing,
                normalizer=normalizer,
                backend=args.backend,
            )

        loss, metrics = loss_at(preferences.margins(pairs, "score"))
        if args.safety_weight:
            # Two margins are two losses on the same log-probs: one pass over the vocabulary.
            safety = loss_at(preferences.margins(pairs, "safety"))
            loss = (loss + args.safety_weight * safety.loss) / (1 + args.safety_weight)
            metrics |= {"safety/beta/mean": safety.metrics["beta/mean"]}
        return loss, metrics

    for pairs in trainer.steps(train, held_out, lambda pairs: trainer.measure(objective, pairs)):
        trainer.update(objective, pairs)


if __name__ == "__main__":
    main()
