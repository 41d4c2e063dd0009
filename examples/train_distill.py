"""Distillation: a student learns a teacher's distribution over the next token.

python examples/train_distill.py                              # on policy: the student samples
python examples/train_distill.py --store-top-k 16             # the teacher scores the replies once
python examples/train_distill.py --stored RUN/top_k.pt        # from that file, with no teacher
"""

import hashlib
import pickle
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastalign as fa
from plumbing import data, layouts, sampling
from plumbing.models import Policy
from plumbing.options import Options, count, share, weight
from plumbing.samples import Sample
from plumbing.tokens import Encoder, count_tokens
from plumbing.trainer import Metrics, Trainer

DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOP_K_FILE = "top_k.pt"
GENERATED = 320  # of the default replies, since the teacher scores them all


class Student(Policy):
    def forward(  # type: ignore[override]
        self, samples: list[Sample], normalizer: float, teacher: Policy | None
    ) -> tuple[Tensor, Metrics]:
        """The loss against `teacher`, or else against the samples' `top_k`."""
        args, batch = self.args, self.collate(samples)
        if teacher:
            total = self.score(batch, teacher, **divergence(args)).sum()
            return total / normalizer, {"divergence": total.detach() / count_tokens(samples)}
        stored = [sample.top_k for sample in samples if sample.top_k]
        ids = batch.spread([top.ids for top in stored], fill=-1)
        top = fa.TopK(ids, batch.spread([top.logprobs for top in stored], fill=0))
        stats = self.score(batch, outputs=(), ids=ids)
        options = {"sft_weight": args.sft_weight, **divergence(args)}
        return fa.distill_loss(stats, batch.labels, top, normalizer=normalizer, **options)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    encoder = Encoder(args)
    if args.on_policy:
        train, held_out = data.prompts(args, encoder, answers=False)
    else:
        replies = data.flatten(data.read(args, args.data, layouts.demonstrations, encoder))
        train, held_out = data.split(replies if args.data else replies[:GENERATED], args.held_out)
    stored = args.stored
    if args.resume and Path(args.resume, TOP_K_FILE).exists():
        stored = Path(args.resume, TOP_K_FILE)
    if stored:
        read_top_k(args, stored, train + held_out)
    teacher = None if stored else load_teacher(args, encoder)
    student = Student(args, encoder)
    trainer = Trainer(args, student, shown=("divergence", "top_k/teacher_mass"))
    if teacher and args.store_top_k:
        store_top_k(trainer, teacher, train + held_out)
        teacher = None

    def objective(samples: list[Sample], normalizer: float) -> tuple[Tensor, Metrics]:
        return trainer.model(samples, normalizer, teacher)

    def completed(items: list[Sample], greedy: bool = False) -> list[Sample]:
        return sampling.sample(student, items, greedy=greedy) if args.on_policy else items

    def evaluate(items: list[Sample]) -> None:
        trainer.measure(objective, completed(items, greedy=True), count_tokens)

    for items in trainer.steps(train, held_out, evaluate):
        trainer.update(objective, completed(items), count_tokens)


def divergence(args: Namespace) -> dict[str, Any]:
    return {"kind": args.kind, "jsd_weight": args.jsd_weight, "tail": args.tail}


def load_teacher(args: Namespace, encoder: Encoder) -> Policy:
    ours, theirs = (e.tokenizer.get_vocab().items() for e in (encoder, Encoder(args, args.teacher)))
    if not (ours <= theirs or theirs <= ours):
        raise SystemExit(f"--teacher {args.teacher} has another tokenizer than {args.model}")
    return Policy(args, encoder, frozen=args.teacher)


def store_top_k(trainer: Trainer, teacher: Policy, samples: list[Sample]) -> None:
    """Give each sample its teacher's top K, and save them all in the run's folder."""
    args = trainer.args

    @torch.no_grad()
    def score(many: list[Sample]) -> list[fa.TopK]:
        tops = []
        for start in range(0, len(many), args.micro_batch_size):
            batch = teacher.collate(many[start : start + args.micro_batch_size])
            top = teacher.score(batch, outputs=(), return_top_k=args.store_top_k).top_k.to("cpu")
            ids, logprobs = top.ids.flatten(0, 1).int(), top.logprobs.flatten(0, 1)
            tops += [fa.TopK(ids[at[at > 0]], logprobs[at[at > 0]]) for at in batch.index.cpu()]
        return tops

    tops = trainer.map(score, samples)
    for sample, top in zip(samples, tops, strict=True):
        sample.top_k = top
    if trainer.rank == 0:
        stored = {
            "temperature": args.temperature,
            "keys": [key(sample) for sample in samples],
            "lengths": [len(top.ids) for top in tops],
            "ids": torch.cat([top.ids for top in tops]),
            "logprobs": torch.cat([top.logprobs for top in tops]),
        }
        path = trainer.run.path / TOP_K_FILE
        torch.save(stored, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
        data.note(f"saved the teacher's top K as {path}")


def read_top_k(args: Namespace, path: str | Path, samples: list[Sample]) -> None:
    try:
        stored = torch.load(path, mmap=True)
        parts = (stored[name].split(stored["lengths"]) for name in ("ids", "logprobs"))
        tops = dict(zip(stored["keys"], map(fa.TopK, *parts), strict=True))
    except (OSError, RuntimeError, LookupError, TypeError, pickle.UnpicklingError) as error:
        raise SystemExit(f"{path} is not a file that --store-top-k wrote: {error!r:.200}") from None
    if stored["temperature"] != args.temperature:
        raise SystemExit(f"{path} was made with --temperature {stored['temperature']}")
    for sample in samples:
        sample.top_k = tops.get(key(sample))
    if missing := sum(sample.top_k is None for sample in samples):
        raise SystemExit(
            f"{path} was made for other tokens: it lacks {missing} of {len(samples)} replies. Use "
            "the same data, tokenizer, template and length limits, or --store-top-k again."
        )


def key(sample: Sample) -> str:
    """Of all that the teacher read, so that the rows' order and the split do not matter."""
    read = [sample.prompt_ids, sample.completion_ids, sample.learned]
    return hashlib.sha256(repr([*read, *map(data.digest, sample.images)]).encode()).hexdigest()


def parse(argv: list[str] | None) -> Namespace:
    options = Options("distill", __doc__, lr=5e-5, steps=20, batch_size=8, unit="replies")
    sampling.add_options(options)
    group = options.add_argument_group("teacher")
    group.add_argument("--teacher", default=DEFAULT_TEACHER, help="with the tokenizer of --model")
    add = group.add_mutually_exclusive_group().add_argument
    add("--store-top-k", type=count, metavar="K", help="score the data's replies once")
    add("--stored", metavar="FILE", help=f"the {TOP_K_FILE} of such a run")
    add = options.add_argument_group("loss").add_argument
    kinds = ("forward_kl", "reverse_kl", "jsd")
    add("--kind", choices=kinds, help="default: reverse_kl on policy, else forward_kl")
    add("--jsd-weight", type=share, default=0.5, help="the teacher's share of the mixture")
    add("--tail", choices=("bucket", "renormalize"), default="bucket", help="beyond the top K")
    add("--sft-weight", type=weight, default=0.0, help="of the replies' cross-entropy")
    args = options.parse(argv)
    args.on_policy = not (args.store_top_k or args.stored)
    args.kind = args.kind or ("reverse_kl" if args.on_policy else "forward_kl")
    options.refuse(args, "on a divergence, whose backward is exact", "grad_noise")
    if args.on_policy:
        options.refuse(args, "without --store-top-k or --stored", "tail", "sft_weight")
    else:
        options.refuse(args, "where nothing is sampled", "top_k", "top_p", "sample_batch_size")
    if args.stored:
        options.refuse(args, "with --stored", "teacher")
    if args.tail == "renormalize" and args.store_top_k == 1:
        options.error("--tail renormalize over one token has no gradient")
    with options.checking():
        ids, zeros = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1)
        fa.distill_loss(zeros, ids[0], fa.TopK(ids, zeros), **divergence(args))
    return args


if __name__ == "__main__":
    main()
