"""Backends for tests of the checks: the `torch` backend under another name, with a chosen fault."""

import torch

from fastalign.backends.divergence import FusedDivergence
from fastalign.backends.interface import Squares
from fastalign.backends.torch import TorchBackend, TorchChunkKernels
from fastalign.backends.torch.divergence import PlainKernels


class Sound(TorchBackend):
    """Counts its passes over logits."""

    dtypes = (torch.bfloat16, torch.float16, torch.float32)

    def __init__(self, name):
        self.name, self.calls = name, 0

    def logits_forward(self, logits, extras):
        self.calls += 1
        return super().logits_forward(logits, extras)


class WrongGradient(Sound):
    def logits_backward(self, logits, stats, grad_outputs, out):
        wrong = grad_outputs._replace(grad_logprobs=grad_outputs.grad_logprobs * 1.02)
        super().logits_backward(logits, stats, wrong, out)


class LosesLastColumn(Sound):
    def logits_backward(self, logits, stats, grad_outputs, out):
        last = out[..., -1].clone()
        super().logits_backward(logits, stats, grad_outputs, out)
        out[..., -1] = last


class RoundsItsLogits(Sound):
    class Kernels(TorchChunkKernels):
        def _logits(self, chunk):
            z, slope = super()._logits(chunk)
            return z.bfloat16().float(), slope

    def chunk_kernels(self, rows):
        return self.Kernels(rows)


class IgnoresFactors(Sound):
    class Kernels(TorchChunkKernels):
        def gradient(self, chunk, *rest):
            super().gradient(chunk._replace(factors=None), *rest)

    def chunk_kernels(self, rows):
        return self.Kernels(rows)


class MisreadsTargetLogits(Sound):
    """Too large an `offset` understates the squares, and too small a one overstates them."""

    def __init__(self, name, offset):
        super().__init__(name)
        self.offset = offset

    def chunk_kernels(self, rows):
        kernels = super().chunk_kernels(rows)
        sound = kernels.forward

        def forward(chunk, moments, cache, extras, squares=None):
            squares = squares and Squares(squares.target_logits + self.offset, squares.sums)
            sound(chunk, moments, cache, extras, squares)

        kernels.forward = forward
        return kernels


class WrongFor(Sound):
    """Only the kernels that are made for one head are wrong, and only from its second chunk on."""

    def __init__(self, name, kind):
        super().__init__(name)
        self.kind = kind

    def chunk_kernels(self, rows):
        kernels = super().chunk_kernels(rows)
        sound = kernels.gradient

        def gradient(chunk, coefficients, *rest):
            kind = (rows.hidden.shape[1], chunk.bias is not None, rows.softcap != 0)
            sound(chunk, coefficients + 0.05 * (kind == self.kind and chunk.start > 0), *rest)

        kernels.gradient = gradient
        return kernels


class DoesNotCompile(Sound):
    def logits_forward(self, logits, extras):
        self.calls += 1
        raise RuntimeError("at 12:4:\n    z = load(row)") from ValueError("no such instruction")


class FaultyDivergence(Sound, FusedDivergence):
    """The plain kernels, with `fault(kernels, comparison)` applied."""

    def __init__(self, name, fault):
        super().__init__(name)
        self.fault = fault

    def divergence_kernels(self, comparison):
        kernels = PlainKernels(comparison)
        self.fault(kernels, comparison)
        return kernels


def subtracts_the_sums(kernels, _):
    def measure(*pieces, sound=kernels.measure):
        gaps = sound(*pieces)
        gaps[:, 4] = gaps[:, 3] - gaps[:, 2]
        return gaps

    kernels.measure = measure


def keeps_no_bias(kernels, _):
    def multiply(model, piece, sound=kernels._raw):
        if not hasattr(piece, "bias"):
            return sound(model, piece)
        sound(model, piece._replace(bias=None))
        return sound(model, piece._replace(keep=None))

    kernels._raw = multiply


def ignores_the_teachers_softcap(kernels, comparison):
    kernels.comparison = comparison._replace(teacher=comparison.teacher._replace(softcap=0.0))
