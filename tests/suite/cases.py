"""Inputs for the primitive in each of its forms, and their results by plain PyTorch."""

from dataclasses import dataclass, field, replace

import torch
from torch.nn.functional import linear

import fastalign as fa

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
#: Logits that exist; a head that trains, with its cache and without; a frozen head.
FORMS = ("logits", "head", "uncached", "frozen")
HEAD_FORMS = FORMS[1:]
HEAD_OPTIONS = ("scale", "softcap", "cache_bytes", "grad_noise")
OUTPUTS = ("entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
#: The most relative error that a gradient may have: one unit in the last place, or 1e-5.
GRADIENT_ERROR = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5}


def name_of(value):
    return str(value).removeprefix("torch.")


@dataclass
class Case:
    """`tensors` is `(logits,)` or the arguments of `LazyLogits`, and `head` is its keywords."""

    tensors: tuple
    labels: torch.Tensor
    head: dict = field(default_factory=dict)
    common: dict = field(default_factory=dict)

    @property
    def leaves(self):
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def source(self):
        if len(self.tensors) == 1:
            return self.tensors[0]
        return fa.LazyLogits(*self.tensors, **self.head)

    def stats(self, outputs=OUTPUTS, **options):
        return fa.token_stats(self.source(), self.labels, outputs=outputs, **self.common, **options)

    def logprobs(self):
        return fa.token_logprobs(self.source(), self.labels, **self.common)

    def gradients(self, output, upstream=None):
        upstream = torch.ones_like(output) if upstream is None else upstream.to(output)
        return torch.autograd.grad(output, self.leaves, upstream, retain_graph=True)

    def exact(self):
        """The same inputs in float64 on the CPU."""
        common = {k: v.cpu() if torch.is_tensor(v) else v for k, v in self.common.items()}
        return replace(self, labels=self.labels.cpu(), common=common).map(
            lambda t: t.cpu().double()
        )

    def exact_gradients(self, upstream=None):
        exact = self.exact()
        return exact.gradients(exact.naive().logprobs, upstream)

    def map(self, change):
        """The same call, with `change` applied to each of `tensors`."""
        tensors = (change(t.detach()).requires_grad_(t.requires_grad) for t in self.tensors)
        return replace(self, tensors=tuple(tensors))

    def logits_by_position(self, logits):
        """The flat rows that score each position, after temperature and 0 if dead, and `live`."""
        shape, labels = self.labels.shape, self.labels.reshape(-1).long()
        logits = logits.reshape(-1, logits.shape[-1])
        offsets = self.common.get("cu_seqlens")
        if offsets is None:
            offsets = torch.arange(0, len(labels) + 1, shape[-1], device=labels.device)
        live = labels != self.common.get("ignore_index", -100)
        if "mask" in self.common:
            live &= self.common["mask"].reshape(-1) != 0
        if self.common.get("shift"):
            live[offsets[offsets < len(labels)].long()] = False
            logits = logits.roll(1, 0)
        temperature = self.common.get("temperature", 1.0)
        if torch.is_tensor(temperature):
            temperature = temperature.repeat_interleave(offsets.diff())[:, None].to(logits)
        return torch.where(live[:, None], logits, 0) / temperature, live

    def whole_logits(self):
        logits = self.tensors[0] if len(self.tensors) == 1 else linear(*self.tensors)
        logits = logits * self.head.get("scale", 1.0)
        softcap = self.head.get("softcap")
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    def naive(self):
        """Every statistic from whole logits in the inputs' own type."""
        shape, labels = self.labels.shape, self.labels.reshape(-1).long()
        logits, live = self.logits_by_position(self.whole_logits())
        all_logprobs = logits.log_softmax(-1)
        logprobs = all_logprobs.gather(1, torch.where(live, labels, 0)[:, None])[:, 0]
        fields = (
            logprobs,
            -(all_logprobs.exp() * all_logprobs.clamp(min=-1e4)).sum(-1),
            logits.mean(-1),
            logprobs >= all_logprobs.amax(-1),
            (2 * all_logprobs).logsumexp(-1),
        )
        return fa.TokenStats(*(x.masked_fill(~live, 0).view(shape) for x in fields))


def build(target, form, hidden, weight, labels, bias=None, *, dtype=torch.float32, **options):
    """A case of `form` on `target`. For logits, the head is applied here, in float64."""
    head = {key: options.pop(key) for key in HEAD_OPTIONS if key in options}
    tensors = [torch.as_tensor(t).double() for t in (hidden, weight, bias) if t is not None]
    if form == "logits":
        tensors, head = [Case(tensors, labels, head).whole_logits()], {}
    elif form == "uncached":
        head["cache_bytes"] = 0
    tensors = [t.detach().to(target.device, dtype, copy=True) for t in tensors]
    for tensor in tensors[:1] if form == "frozen" else tensors:
        tensor.requires_grad_()
    common = {k: v.to(target.device) if torch.is_tensor(v) else v for k, v in options.items()}
    labels = torch.as_tensor(labels).to(target.device)
    return Case(tuple(tensors), labels, head, {**common, "backend": target.backend})


def with_logits(target, form, logits, labels, **options):
    """A case whose raw logits are the given rows: each hidden state picks a column of the head."""
    logits = torch.as_tensor(logits, dtype=torch.float64)
    return build(target, form, torch.eye(len(logits)), logits.T.contiguous(), labels, **options)


def peaked(shape=(2, 5), hidden_size=24, vocabulary=83, *, live=0.75):
    """Hidden states, a head and labels like a trained model's: most labels are likely ones."""
    hidden = torch.randn(*shape, hidden_size)
    weight = torch.randn(vocabulary, hidden_size) * 4 / hidden_size**0.5
    labels = torch.distributions.Categorical(logits=hidden @ weight.T / 2).sample()
    labels.view(-1)[1:].masked_fill_(torch.rand(labels.numel() - 1) > live, -100)
    return hidden, weight, labels


def relative_error(actual, exact):
    error = torch.linalg.vector_norm(actual.detach().cpu().double() - exact)
    return (error / torch.linalg.vector_norm(exact).clamp(min=1e-300)).item()


def assert_gradients(actual, exact, dtype=None):
    for index, (found, wanted) in enumerate(zip(actual, exact, strict=True)):
        assert found.shape == wanted.shape
        error = relative_error(found, wanted)
        assert error <= GRADIENT_ERROR[dtype or found.dtype], f"gradient {index}: error {error:.2e}"


def assert_values(actual, exact):
    torch.testing.assert_close(actual.detach().cpu().double(), exact.double(), rtol=0, atol=1e-4)


def assert_matches_float64(case, *, upstream=None, entropy_upstream=None):
    """Compares every statistic, and the gradients for a random or a given upstream."""
    exact_case = case.exact()
    stats, exact = case.stats(), exact_case.naive()
    for name in ("logprobs", *OUTPUTS):
        assert_values(getattr(stats, name), getattr(exact, name))
    if upstream is None:
        upstream = torch.randn(case.labels.shape)

    def objective(of):
        total = (of.logprobs * upstream.to(of.logprobs)).sum()
        if entropy_upstream is not None:
            total = total + (of.entropy * entropy_upstream.to(of.entropy)).sum()
        return total

    assert_gradients(case.gradients(objective(stats)), exact_case.gradients(objective(exact)))


def top_k(logits, count=6):
    logprobs, ids = logits.detach().double().log_softmax(-1).topk(count)
    return fa.TopK(ids, logprobs.float())


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def results(case):
    """The log-probs, and their gradients."""
    logprobs = case.logprobs()
    return logprobs, *case.gradients(logprobs)


def logits_case(target, logits, labels, **common):
    """A case that reads `logits` where they lie."""
    labels = torch.as_tensor(labels, device=target.device)
    return Case((logits.requires_grad_(),), labels, common={"backend": target.backend, **common})
