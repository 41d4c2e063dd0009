"""PPO with a value head, GAE and KL-shaped rewards.

python examples/train_ppo.py                                        # a verifier, on additions
python examples/train_ppo.py --data prompts.jsonl --reward-model RUN/model
"""

from argparse import Namespace
from functools import partial

import torch
from torch import Tensor

import fastalign as fa
from fastalign import signals
from plumbing import data, layouts, rollouts
from plumbing.models import Policy, RewardModel
from plumbing.options import Options, positive, share, weight
from plumbing.samples import Sample
from plumbing.tokens import Encoder, completion_mask, count_tokens
from plumbing.trainer import Metrics, Trainer


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    encoder = Encoder(args)
    train, held_out = data.prompts(args, encoder, answers=not (args.reward_model or args.reward))
    judge = rollouts.judge(args, train + held_out)
    demonstrations = []
    if args.sft_weight:
        rows = data.read(args, args.sft_data or args.data, layouts.demonstrations, encoder)
        demonstrations = data.without(data.flatten(rows), held_out)
    policy = Policy(args, encoder, value_head=True)
    trainer = Trainer(args, policy, shown=("reward", "accuracy", "kl", "value/loss", "length"))
    reference = policy.reference()
    if args.reward_model:
        judge = partial(rate, RewardModel.load(args, args.reward_model, trainer.device))

    def logprobs_and_values(samples: list[Sample]) -> Tensor:
        out = policy(samples)
        return torch.stack([out.stats.logprobs, out.values], -1)

    def objective(
        samples: list[Sample],
        normalizer: float,
        old_values: Tensor,
        returns: Tensor,
        **given: Tensor,
    ) -> tuple[Tensor, Metrics]:
        out = trainer.model(samples, entropy=True)
        actor = fa.ppo_loss(
            out.stats,
            out.labels,
            given["advantages"],
            old_logprobs=given["old_logprobs"],
            reference=given["reference"],  # only to be logged: the KL is in the rewards
            epsilon=args.epsilon,
            entropy_coef=args.entropy_coef,
            normalizer=normalizer,
        )
        critic = fa.ppo_value_loss(
            out.values, out.labels, returns, old_values=old_values, normalizer=normalizer
        )
        return actor.loss + args.value_weight * critic.loss, actor.metrics | critic.metrics

    def sft_term(samples: list[Sample], normalizer: float) -> tuple[Tensor, Metrics]:
        out = trainer.model(samples)
        loss, metrics = fa.sft_loss(out.stats, out.labels, normalizer=normalizer)
        return args.sft_weight * loss, metrics

    evaluate = partial(rollouts.evaluate, trainer, policy, judge)
    for prompts in trainer.steps(train, held_out, evaluate):
        samples, scores = rollouts.collect(trainer, policy, judge, prompts)
        mask = completion_mask(samples).to(trainer.device)
        logprobs, values = policy.in_pieces(logprobs_and_values, samples).unbind(-1)
        ref_logprobs = reference(samples)
        rewards = signals.kl_shaped_rewards(
            scores, logprobs, ref_logprobs, mask, kl_coef=args.kl_coef
        )
        advantages, returns = signals.gae(rewards, values, mask, gamma=args.gamma, lam=args.lam)
        for piece, given in rollouts.minibatches(
            args,
            samples,
            advantages=signals.whiten(advantages, mask, process_group=trainer.process_group),
            returns=returns,
            old_logprobs=logprobs,
            old_values=values,
            reference=ref_logprobs,
        ):
            if demonstrations:
                trainer.accumulate(
                    sft_term, rollouts.draw(demonstrations, len(piece)), count_tokens
                )
            trainer.update(objective, piece, count_tokens, **given)


def rate(model: RewardModel, samples: list[Sample]) -> dict[str, Tensor]:
    return {"reward": torch.tensor(model.rewards(samples))}


def parse(argv: list[str] | None) -> Namespace:
    options = Options("ppo", __doc__, lr=1e-5, steps=24, batch_size=32, unit="prompts")
    add = options.add_argument_group("loss").add_argument
    add("--reward-model", help="rewards come from this model, not from the verifier")
    add("--kl-coef", type=weight, default=0.02, help="each token's KL is taken off its reward")
    add("--gamma", type=share, default=1.0, help="the discount")
    add("--lam", type=share, default=0.95, help="GAE's λ")
    add("--epsilon", type=positive, default=0.2, help="the ratio's clip")
    add("--value-weight", type=weight, default=0.1, help="of the value loss")
    add("--entropy-coef", type=weight, default=0.0, help="the entropy bonus")
    add("--sft-weight", type=weight, default=0.0, help="of a cross-entropy term")
    add("--sft-data", help="the demonstrations for that term (default: --data)")
    args = rollouts.parse(options, argv, minibatches=2)
    if args.reward_model:
        options.refuse(args, "with --reward-model", "reward", "format_weight")
    if not args.sft_weight:
        options.refuse(args, "without --sft-weight", "sft_data")
    return args


if __name__ == "__main__":
    main()
