"""Off-policy learning with reshaped importance weights: `(π / μ)^γ · φ(reward) · ∇ log π`.

python examples/train_is_reshape.py                       # a replay buffer, on generated additions
python examples/train_is_reshape.py --data scored.jsonl   # prompt, completion, reward
"""

import math
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fastalign as fa
from fastalign import signals
from plumbing import data, rollouts
from plumbing.data import Group
from plumbing.models import Policy
from plumbing.options import Options, count, positive, share
from plumbing.replay import ReplayBuffer, remember_sampler
from plumbing.samples import Sample
from plumbing.tokens import Encoder, completion_mask, count_tokens
from plumbing.trainer import Metrics, Trainer

SHOWN = ("is/gamma", "is/ess", "reward", "accuracy", "nll", "ranking_accuracy")


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    (from_file if args.data and not args.online else from_replay)(args, Encoder(args))


def from_replay(args: Namespace, encoder: Encoder) -> None:
    """μ is the policy as it was when it drew each completion."""
    train, held_out = data.prompts(args, encoder)
    policy, buffer = Policy(args, encoder), ReplayBuffer(args.buffer_size)
    trainer = Trainer(args, policy, SHOWN, keep=buffer)
    verify = partial(rollouts.verify, args)
    evaluate = partial(rollouts.evaluate, trainer, policy, verify)
    for prompts in trainer.steps(train, held_out, evaluate):
        samples, _ = rollouts.collect(trainer, policy, verify, prompts, args.group_size)
        remember_sampler(samples, policy.logprobs)
        buffer.add(samples, args.group_size)
        for _ in range(args.replays):
            learn(trainer, policy, rollouts.draw(buffer.groups, len(prompts)))


def from_file(args: Namespace, encoder: Encoder) -> None:
    """Whoever wrote the completions is unknown, so the initial model stands in for μ."""
    train, held_out = data.scored_groups(args, encoder)
    policy = Policy(args, encoder)
    trainer = Trainer(args, policy, SHOWN)
    initial = policy.reference()

    def evaluate(groups: list[Group]) -> None:
        for group in groups:
            lengths = completion_mask(group).sum(1).clamp(min=1)
            nll, rewards = -policy.logprobs(group).sum(1).cpu() / lengths, scores(group)
            trainer.log({"nll": (nll * reward_weights(args, rewards)).mean()})
            if (better := rewards[:, None] > rewards).any():
                likelier = (nll[:, None] < nll)[better].float()
                trainer.log({"ranking_accuracy": likelier.mean()}, len(likelier))

    for groups in trainer.steps(train, held_out, evaluate):
        remember_sampler(data.flatten(groups), initial)
        learn(trainer, policy, groups)


def learn(trainer: Trainer, policy: Policy, groups: list[Group]) -> None:
    args, samples = trainer.args, data.flatten(groups)
    phi = torch.cat([reward_weights(args, scores(group)) for group in groups]).to(trainer.device)
    old = pad_sequence([torch.tensor(s.sampler_logprobs) for s in samples], True).to(trainer.device)

    # γ and the weights' mean belong to the whole batch, so they are found before it is cut into
    # micro-batches. With only one, `gamma="adaptive", self_normalize=True` would do the same.
    log_w = policy.logprobs(samples) - old
    if args.level == "sequence":
        log_w, old = log_w.sum(1), old.sum(1)
    else:
        log_w = log_w[completion_mask(samples)]
    log_w = torch.tensor(trainer.gather(log_w.tolist()))
    gamma = args.gamma
    if gamma is None:
        gamma = signals.adaptive_gamma(log_w, min_ess=args.min_ess).item()
    # Weights are measured from the largest, or from the clip, so that none of them overflows.
    top = min(log_w.max().item(), math.log(args.max_weight or math.inf))
    log_f = gamma * (log_w - top).clamp(max=0)
    ess = signals.effective_sample_size(log_f) / len(log_f)
    trainer.log({"is/gamma": gamma, "is/ess": ess, "is/log_weight": log_w.mean()})

    def objective(
        samples: list[Sample], normalizer: float, phi: Tensor, old: Tensor
    ) -> tuple[Tensor, Metrics]:
        out = trainer.model(samples)
        loss, _ = fa.is_reshape_loss(
            out.stats,
            out.labels,
            phi,
            old_logprobs=old + top,
            gamma=gamma,
            max_weight=1.0,
            level=args.level,
            normalizer=normalizer,
        )
        return loss / log_f.exp().mean().item(), {}

    denominator = len if args.level == "sequence" else count_tokens
    trainer.update(objective, samples, denominator, phi=phi, old=old)


def scores(group: Group) -> Tensor:
    return torch.tensor([sample.score for sample in group])


def reward_weights(args: Namespace, rewards: Tensor) -> Tensor:
    """φ for one group, with a mean of 1."""
    beta = args.reward_beta if "exp" in args.transform else 1.0
    return signals.transform_rewards(rewards, args.transform, beta=beta) * len(rewards)


def parse(argv: list[str] | None) -> Namespace:
    options = Options("is_reshape", __doc__, lr=1e-5, steps=24, batch_size=4, unit="prompts")
    rollouts.add_options(options)
    add = options.add_argument_group("replay").add_argument
    add("--online", action="store_true", help="--data has questions and answers to sample on")
    add("--group-size", type=count, default=8, help="completions for each prompt")
    add("--buffer-size", type=count, default=32, help="groups kept by each process")
    add("--replays", type=count, default=1, help="updates from the buffer in each step")
    add = options.add_argument_group("loss").add_argument
    add("--gamma", type=share, help="0 is reward-weighted SFT (default: adaptive)")
    add("--min-ess", type=share, default=0.3, help="the share that adaptive γ keeps effective")
    add("--max-weight", type=positive, help="clips π / μ")
    add("--level", choices=("sequence", "token"), default="sequence", help="of the weights")
    kinds = ("linear", "exp", "clipped_exp", "power", "threshold")
    add("--transform", choices=kinds, default="exp", help="φ")
    add("--reward-beta", type=positive, default=0.25, help="the temperature of exp")
    args = options.parse(argv)
    if args.gamma is not None:
        options.refuse(args, "with a fixed --gamma", "min_ess")
    if "exp" not in args.transform:
        options.refuse(args, f"with --transform {args.transform}", "reward_beta")
    if args.data and not args.online:
        sampling = ("temperature", "sample_batch_size", "format_weight", "group_size")
        options.refuse(args, "without --online", *sampling, "buffer_size", "replays")
    return args


if __name__ == "__main__":
    main()
