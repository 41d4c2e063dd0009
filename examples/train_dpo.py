"""DPO with dynamic β: the larger a pair's score margin, the more the pair is trusted.

python examples/train_dpo.py                      # generated, scored pairs
python examples/train_dpo.py --data pairs.jsonl   # prompt, chosen, rejected[, score_chosen, ...]
python examples/train_dpo.py --pictures           # MM-DPO: SmolVLM on drawn pictures
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastalign as fa
from plumbing import data, pictures, preferences
from plumbing.data import Group
from plumbing.models import Policy
from plumbing.options import Options, positive, weight
from plumbing.tokens import Encoder, count_tokens
from plumbing.trainer import Metrics, Trainer

REFERENCE_FREE: dict[str, Callable[..., fa.LossOutput]] = {
    "simpo": fa.simpo_loss,
    "cpo": fa.cpo_loss,
    "orpo": fa.orpo_loss,
}


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    encoder = Encoder(args)
    train, held_out = data.pairs(
        args, encoder, generated=pictures.rows() if args.pictures else None
    )
    policy = Policy(args, encoder)
    shown = ("loss", "rewards/accuracies", "rewards/margins", "logps/accuracies")
    trainer = Trainer(args, policy, shown)
    preferences.add_scores(trainer, train + held_out)
    reference = None
    if args.loss[0] not in REFERENCE_FREE:
        reference = preferences.reference(trainer, policy, train + held_out)
    preferences.save(trainer, train + held_out)

    def objective(pairs: list[Group], **normalizers: Any) -> tuple[Tensor, Metrics]:
        samples = data.stack(pairs)
        out, ref_logprobs = preferences.score(trainer, reference, samples)

        def loss_at(kind: str) -> fa.LossOutput:
            margin = preferences.margins(pairs, kind, trainer.device)
            return pair_loss(args, out.stats, out.labels, ref_logprobs, margin, **normalizers)

        loss, metrics = loss_at("score")
        # The implicit rewards are all 0 at the start. This accuracy needs no reference.
        chosen, rejected = out.stats.logprobs.detach().sum(1).chunk(2)
        metrics["logps/accuracies"] = (chosen > rejected).float().mean()
        if args.safety_weight:
            # Two margins are two losses on the same log-probs: one pass over the vocabulary.
            safety = loss_at("safety")
            loss = (loss + args.safety_weight * safety.loss) / (1 + args.safety_weight)
            metrics["safety/beta/mean"] = safety.metrics["beta/mean"]
        return loss, metrics

    for pairs in trainer.steps(train, held_out, partial(trainer.measure, objective)):
        nll: dict[str, Any] = {}
        if {"sft", "cpo", "orpo"} & set(args.loss):  # these hold a mean over the chosen tokens
            nll["nll_normalizer"] = trainer.share(count_tokens([chosen for chosen, _ in pairs]))
        trainer.update(partial(objective, **nll), pairs)


def pair_loss(
    args: Namespace,
    policy: fa.TokenStats,
    labels: Tensor,
    reference: Tensor | None,
    margin: Tensor,
    **options: Any,
) -> fa.LossOutput:
    beta = args.beta
    if has_dynamic_beta(args):
        beta = fa.DynamicBeta(margin, base=args.beta, w=args.beta_w, k=args.beta_k)
    if args.label_smoothing:
        options["label_smoothing"] = args.label_smoothing
    if reference is None:
        return REFERENCE_FREE[args.loss[0]](policy, labels, beta=beta, **options)
    return fa.dpo_loss(
        policy,
        labels,
        reference,
        beta=beta,
        loss_type=args.loss,
        loss_weights=args.loss_weights,
        **options,
    )


def has_dynamic_beta(args: Namespace) -> bool:
    """AOT sorts the pairs apart, and SFT alone has no β."""
    return args.beta_w > 0 and args.loss != ["sft"] and not {"aot", "aot_unpaired"} & set(args.loss)


def parse(argv: list[str] | None) -> Namespace:
    options = Options("dpo", __doc__, lr=1e-5, steps=40, batch_size=8, unit="pairs")
    add = options.add_argument_group("loss").add_argument
    add("--loss", nargs="+", default=["sigmoid"], help="dpo_loss's types, or simpo, cpo or orpo")
    add("--loss-weights", nargs="+", type=weight, help="one for each --loss")
    add("--beta", type=positive, default=0.1, help="β at a margin of 0")
    add("--beta-w", type=weight, default=0.5, help="β rises to (1 + w) β; 0 keeps it constant")
    add("--beta-k", type=positive, default=0.5, help="how fast β rises with the margin")
    add("--label-smoothing", type=weight, default=0.0, help="the share of flipped labels")
    add("--safety-weight", type=weight, default=0.0, help="λ, the weight of a second margin")
    add("--reward-model", help="score the pairs with this model")
    add("--safety-model", help="take the second margin from this model")
    add("--precompute-reference", action="store_true", help="up front, to hold no second model")
    options.add_argument("--pictures", action="store_true", help="train SmolVLM on drawn pictures")
    if options.parse_args(argv).pictures:
        options.set_defaults(**pictures.OPTIONS)
        options.steps, options.lr = pictures.STEPS, pictures.LR
    args = options.parse(argv)
    if args.pictures:
        options.refuse(args, "with --pictures", "data")
    free = args.loss[0] in REFERENCE_FREE
    if free:
        options.refuse(args, f"with {args.loss[0]}", "precompute_reference", "loss_weights")
        if len(args.loss) > 1:
            options.error(f"--loss {args.loss[0]} cannot be mixed with others")
    if not has_dynamic_beta(args):
        options.refuse(args, "while β is constant", "beta_k", "safety_weight", "reward_model")
        if args.beta_w:
            options.refuse(args, "with this --loss", "beta_w")
    if not args.safety_weight:
        options.refuse(args, "without --safety-weight", "safety_model")
    with options.checking():
        stats, labels = fa.TokenStats(-torch.ones(2, 2)), torch.zeros(2, 2, dtype=torch.long)
        pair_loss(args, stats, labels, None if free else -torch.ones(2), torch.zeros(1))
    return args


if __name__ == "__main__":
    main()
