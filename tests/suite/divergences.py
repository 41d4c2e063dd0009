"""Two models for a divergence, and its value by plain PyTorch in float64."""

from dataclasses import dataclass, replace

import torch

import fastalign as fa
from tests.suite.cases import FORMS, Case, assert_gradients, assert_values, build, peaked

KINDS = ("forward_kl", "reverse_kl", "jsd")


def kl(log_p, log_q):
    return (log_p.exp() * torch.where(log_p.exp() == 0, 0, log_p - log_q)).sum(-1)


def naive_divergence(log_q, log_p, kind, b=0.5):
    if kind != "jsd":
        return kl(log_p, log_q) if kind == "forward_kl" else kl(log_q, log_p)
    log_m = (b * log_p.exp() + (1 - b) * log_q.exp()).clamp(min=1e-300).log()
    return b * kl(log_p, log_m) + (1 - b) * kl(log_q, log_m)


@dataclass
class Both:
    """The labels and the common keywords are the student's."""

    student: Case
    teacher: Case
    kind: str = "forward_kl"

    @property
    def options(self):
        return {"kind": self.kind, **({"jsd_weight": 0.3} if self.kind == "jsd" else {})}

    def divergence(self):
        student, teacher = self.student, self.teacher.source()
        return fa.token_divergence(
            student.source(), student.labels, teacher, **self.options, **student.common
        )

    def exact(self):
        return replace(self, student=self.student.exact(), teacher=self.teacher.exact())

    def naive(self):
        sides = [self.student.whole_logits(), self.teacher.whole_logits().detach()]
        shared = min(side.shape[-1] for side in sides)
        log_q, log_p = (self.student.logits_by_position(x[..., :shared])[0] for x in sides)
        found = naive_divergence(log_q.log_softmax(-1), log_p.log_softmax(-1), self.kind, 0.3)
        return found.view(self.student.labels.shape)

    def assert_matches_float64(self, upstream=None):
        upstream = torch.randn(self.student.labels.shape) if upstream is None else upstream
        exact = self.exact()
        found, wanted = self.divergence(), exact.naive()
        assert_values(found, wanted)
        gradients = self.student.gradients(found, upstream)
        assert_gradients(gradients, exact.student.gradients(wanted, upstream))
        return found, gradients


def related(target, forms, kind, shape=(2, 5), sizes=(24, 40), vocabulary=211, **options):
    """A teacher that mostly agrees with its student, as a real one does."""
    hidden, weight, labels = peaked(shape, sizes[0], vocabulary)
    extra, rows, _ = peaked(shape, sizes[1] - sizes[0], vocabulary)
    theirs = torch.cat([hidden, extra / 3], -1), torch.cat([weight, rows], -1)
    teacher = options.pop("teacher", {})
    teacher.setdefault("dtype", options.get("dtype", torch.float32))
    return Both(
        build(target, forms[0], hidden, weight, labels, **options),
        build(target, forms[1], *theirs, labels, **teacher),
        kind,
    )


def naive_top_k(logits, teacher, kind="forward_kl", tail="bucket", b=0.5):
    """For a teacher with no padding and no repeats."""

    def complete(logprobs):
        if tail == "renormalize":
            return logprobs.log_softmax(-1)
        mass = logprobs.logsumexp(-1, keepdim=True).clamp(max=-1e-7)
        return torch.cat([logprobs, (-mass.expm1()).log()], -1)

    log_q = logits.log_softmax(-1).gather(-1, teacher.ids)
    return naive_divergence(complete(log_q), complete(teacher.logprobs.double()), kind, b)


@dataclass
class Distilled(Case):
    """A student whose divergence stands in for its log-probs, so that one test serves both."""

    teacher: Case | None = None
    kind: str = "forward_kl"

    def logprobs(self):
        return Both(self, self.teacher, self.kind).divergence()

    def naive(self):
        return fa.TokenStats(Both(self, self.teacher, self.kind).naive())

    def map(self, change):
        return replace(super().map(change), teacher=self.teacher.map(change))


#: `FORMS`, and a divergence from each form of student.
EVERY_FORM = (*FORMS, "logits-jsd", "head-forward_kl", "frozen-reverse_kl")


def draw(target, form, shape=(2, 5), size=24, vocabulary=83, **options):
    """A case of any of `EVERY_FORM`."""
    form, _, kind = form.partition("-")
    if not kind:
        return build(target, form, *peaked(shape, size, vocabulary), **options)
    forms = form, "logits" if form == "logits" else "head"
    both = related(target, forms, kind, shape, (size, size + 16), vocabulary, **options)
    return Distilled(**vars(both.student), teacher=both.teacher, kind=kind)


def models(case):
    return (case, case.teacher) if isinstance(case, Distilled) else (case,)
