"""`grpo_loss` and the weight helpers against TRL's own trainers, down to a model's gradients."""

import math

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from fastalign import signals

pytest.importorskip("trl")

from tests.integrations.models import VOCAB
from tests.integrations.trl.trainers import make_trainer

TYPES = ("grpo", "bnpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
BY_SEQUENCE, CAP = {"importance_sampling_level": "sequence"}, {"epsilon_high": 1.1}
PROMPT, LONGEST = 3, 7
LENGTHS = torch.tensor([7, 2, 5, 1, 6, 4])


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return make_trainer("GRPO", tmp_path_factory.mktemp("grpo"), max_completion_length=LONGEST)


@pytest.fixture
def peer(trainer, monkeypatch):
    return Peer(trainer, monkeypatch)


class Peer:
    """One batch, for TRL's trainer and for fastalign on the trainer's model."""

    def __init__(self, trainer, monkeypatch):
        self.trainer, self._monkeypatch = trainer, monkeypatch
        self.ids = torch.randint(3, VOCAB, (len(LENGTHS), PROMPT + LONGEST))
        self.mask = torch.arange(LONGEST) < LENGTHS[:, None]
        self.labels = self.ids[:, PROMPT:].masked_fill(~self.mask, -100)
        with torch.no_grad():
            self.stats = fa.token_stats(self.policy(), self.labels)
        self.old, self.reference, self.sampler = (
            self.stats.logprobs + spread * torch.randn(self.mask.shape)
            for spread in (0.4, 0.7, 0.6)
        )
        self.old[0, 0] -= 3  # beyond CISPO's cap
        self.advantages = torch.tensor([1.0, -0.5, -2.0, 0.7, 0.3, -1.2])

    def policy(self):
        model = self.trainer.model
        hidden = model.model(self.ids).last_hidden_state
        return fa.LazyLogits(hidden[:, PROMPT - 1 : -1], model.lm_head.weight)

    def configure(self, **settings):
        """The trainer keeps some of its settings itself, and reads others from its `args`."""
        for name, value in settings.items():
            owner = self.trainer if hasattr(self.trainer, name) else self.trainer.args
            self._monkeypatch.setattr(owner, name, value)

    def compare(self, compute_loss=None, *, on_policy=False, skip=(), **options):
        trainer, parameters = self.trainer, list(self.trainer.model.parameters())
        trainer.model.eval()  # so that TRL does not scale for gradient accumulation
        trainer._metrics["eval"].clear()
        old = None if on_policy else self.old
        inputs = {
            "prompt_ids": self.ids[:, :PROMPT],
            "prompt_mask": torch.ones_like(self.ids[:, :PROMPT]),
            "completion_ids": self.ids[:, PROMPT:],
            "completion_mask": self.mask.long(),
            "advantages": self.advantages,
            "old_per_token_logps": old,
            "ref_per_token_logps": self.reference,
            "sampling_per_token_logps": self.sampler,
            "num_items_in_batch": self.mask.sum(),
        }
        expected = (compute_loss or type(trainer)._compute_loss)(trainer, trainer.model, inputs)

        defaults = {"old_logprobs": old, "reference": self.reference, "kl_coef": trainer.beta}
        defaults["kl_ratio_correction"] = trainer.args.use_bias_correction_kl
        stats = fa.token_stats(self.policy(), self.labels)
        loss, metrics = fa.grpo_loss(stats, self.labels, self.advantages, **defaults | options)
        assert_close(loss, expected, rtol=1e-5, atol=1e-6)
        found, wanted = (
            torch.cat([x.flatten() for x in torch.autograd.grad(total, parameters)])
            for total in (loss, expected)
        )
        assert (found - wanted).norm() < 1e-5 * wanted.norm()
        for name, (value,) in trainer._metrics["eval"].items():
            if not name.startswith(("sampling/", *skip)):
                assert metrics[name].item() == pytest.approx(value, rel=1e-5, abs=1e-6), name


@pytest.mark.parametrize("loss_type", TYPES)
@pytest.mark.parametrize("case", ["off_policy", "on_policy", "token_advantages", "plain_kl"])
def test_the_eight_types(peer, loss_type, case):
    peer.configure(loss_type=loss_type, **BY_SEQUENCE if loss_type == "luspo" else {})
    if loss_type == "cispo":
        peer.configure(epsilon_high=5.0)
    peer.configure(use_bias_correction_kl=case != "plain_kl")
    if case == "token_advantages":
        peer.advantages = torch.randn(peer.mask.shape)
    # With advantages for each token TRL takes this one's mean over tokens, not sequences.
    skip = ("vespo/",) if case == "token_advantages" else ()
    options = {"loss_type": loss_type, "on_policy": case == "on_policy", "skip": skip}
    if loss_type == "dr_grpo":
        options["max_completion_length"] = LONGEST
    if (loss_type, case) == ("luspo", "token_advantages"):
        # TRL pools the gradient of advantages that vary within a sequence; see the manual.
        peer.advantages = peer.advantages[:, :1].expand_as(peer.mask)
    peer.compare(**options)


@pytest.mark.parametrize(
    ("loss_type", "theirs", "ours"),
    [
        *((name, BY_SEQUENCE, {"level": "sequence"}) for name in ("grpo", "dapo", "sapo")),
        ("cispo", BY_SEQUENCE | CAP, {"level": "sequence", "skip": ("cispo",), **CAP}),
        ("gspo", BY_SEQUENCE | {"loss_type": "grpo"}, {}),
        (
            "dapo",
            {"epsilon_low": 0.1, "epsilon_high": 0.28, "delta": 1.4},
            {"epsilon": 0.1, "epsilon_high": 0.28, "dual_clip": 1.4},
        ),
        ("dapo", {"_entropy_bonus_enabled": True, "entropy_coef": 0.3}, {"entropy_coef": 0.3}),
        (
            "sapo",
            {"sapo_temperature_pos": 0.5, "sapo_temperature_neg": 2.0},
            {"sapo_temperatures": (0.5, 2.0)},
        ),
        ("vespo", {"vespo_k_pos": 1.0, "vespo_k_neg": 1.5}, {"vespo_k": (1.0, 1.5)}),
        ("vespo", {"vespo_lambda_pos": 0.5, "vespo_lambda_neg": 0.7}, {"vespo_lambda": (0.5, 0.7)}),
    ],
)
def test_settings(peer, loss_type, theirs, ours):
    peer.configure(**{"loss_type": loss_type, **theirs})
    peer.compare(loss_type=loss_type, **ours)


def test_gmpo(peer):
    from trl.experimental.gmpo import GMPOTrainer

    peer.configure(epsilon_low=0.4, epsilon_high=0.3, use_bias_correction_kl=False)
    peer.compare(GMPOTrainer._compute_loss, loss_type="gmpo", epsilon=0.4, epsilon_high=0.3)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("mode", ["mask", "truncate"])
def test_the_three_weights_together(peer, level, mode):
    peer.configure(loss_type="grpo", use_vllm=True, vllm_importance_sampling_mode=f"{level}_{mode}")
    peer.configure(vllm_importance_sampling_clip_min=0.4, vllm_importance_sampling_clip_max=2.0)
    peer.configure(top_entropy_quantile=0.7, off_policy_mask_threshold=0.1)
    peer.sampler[2] += 0.5
    peer.sampler[0, 0] = math.nan
    stats, mask, bounds = peer.stats, peer.mask, {"min_weight": 0.4, "max_weight": 2.0}
    factors = (
        signals.sampler_correction(peer.old, peer.sampler, mask, level=level, mode=mode, **bounds),
        signals.high_entropy_mask(stats.entropy, mask, top=0.7),
        signals.off_policy_mask(stats.logprobs, peer.sampler, peer.advantages, mask, threshold=0.1),
    )
    assert all(factor[mask].min() < 1 <= factor.max() for factor in factors)
    peer.compare(weights=math.prod(factors))


def test_vespo_takes_the_sampler_correction_in_its_old_logprobs(peer):
    peer.configure(loss_type="vespo", use_vllm=True, vllm_importance_sampling_mode="token_truncate")
    correction = signals.sampler_correction(
        peer.old, peer.sampler, peer.mask, level="token", mode="truncate"
    )
    peer.configure(use_bias_correction_kl=False)
    peer.compare(loss_type="vespo", old_logprobs=peer.old - correction.log())
