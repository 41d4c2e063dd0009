"""Values, metrics and gradients against TRL's and Liger's own loss code."""

import importlib
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

import fastalign as fa

TYPES_OF_A_DIFFERENCE = ["sigmoid", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo"]
TYPES_OF_A_DIFFERENCE += ["sigmoid_norm"]
TYPES_OF_EACH_SIDE = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]
TRL_TYPES = [*TYPES_OF_A_DIFFERENCE, *TYPES_OF_EACH_SIDE, "aot", "aot_unpaired", "sft"]
LIGER_TYPES = ["sigmoid", "hinge", "exo_pair", "robust", "discopop", *TYPES_OF_EACH_SIDE]
# Both peers ignore the smoothing of "sigmoid", so that one is compared through CPO.
SMOOTHED = ("exo_pair", "robust", "udpo", "aot", "aot_unpaired")
BETAS = torch.tensor([0.1, 0.5, 0.2, 0.9])
EXTENSIONS = {"ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"}


@pytest.fixture
def data():
    """Four pairs, with prompts and completions of unequal lengths."""
    hidden = torch.randn(8, 9, 6, requires_grad=True)
    weight = (torch.randn(13, 6) * 0.8).requires_grad_()
    other = hidden.detach() + 0.4 * torch.randn(8, 9, 6)
    ids = torch.distributions.Categorical(logits=hidden @ weight.T).sample().roll(1, 1)
    starts = torch.tensor([1, 3, 2, 2] * 2)[:, None]
    ends = torch.tensor([9, 5, 7, 3, 4, 9, 7, 8])[:, None]
    attended = torch.arange(9) < ends
    completion = attended & (torch.arange(9) >= starts)
    return SimpleNamespace(
        hidden=hidden,
        weight=weight,
        other=other,
        ids=ids,
        attended=attended,
        completion=completion,
        labels=ids.masked_fill(~completion, -100),
        policy=fa.LazyLogits(hidden, weight),
        reference=fa.LazyLogits(other, weight),
    )


def assert_same(data, ours, loss, metrics=None, names=()):
    found = (ours.loss, *torch.autograd.grad(ours.loss, (data.hidden, data.weight)))
    wanted = (loss, *torch.autograd.grad(loss, (data.hidden, data.weight)))
    for actual, exact in zip(found, wanted, strict=True):
        assert exact.norm() > 0
        assert (actual - exact).norm() <= 2e-5 * exact.norm()
    for name in names:
        assert ours.metrics[name].item() == pytest.approx(metrics[name], rel=1e-4, abs=1e-6), name


PAIR_METRICS = [f"rewards/{name}" for name in ("chosen", "rejected", "margins", "accuracies")]
PAIR_METRICS += ["logps/chosen", "logps/rejected"]


class Model(torch.nn.Module):
    """What TRL's trainers read from a model, by plain PyTorch from given logits."""

    is_activation_checkpointing = False
    activation_checkpointing_disable = activation_checkpointing_enable = None

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, *_, labels=None, **__):
        if labels is None:
            return SimpleNamespace(logits=self.logits)
        every, labels = self.logits[:, :-1].log_softmax(-1), labels[:, 1:]
        unused = torch.zeros(labels.shape)
        return SimpleNamespace(
            log_probs=every.gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0),
            log_sum_sq_probs=(2 * every).logsumexp(-1),
            entropy=unused,
            mean_logits=unused,
            is_top1=unused.bool(),
        )


def trainer(path, model, **settings):
    """A TRL trainer with only the attributes that its loss reads: a real one takes seconds."""
    pytest.importorskip("trl")
    module, name = path.rsplit(".", 1)
    instance = object.__new__(getattr(importlib.import_module(module), name))
    gather = torch.atleast_1d
    vars(instance).update(
        model=model,
        accelerator=SimpleNamespace(device="cpu", gather=gather, gather_for_metrics=gather),
        aux_loss_enabled=False,
        is_encoder_decoder=False,
        precompute_ref_logps=False,
        _metrics={"train": defaultdict(list)},
        _total_train_tokens=0,
        _tp_size=1,
        **settings,
    )
    return instance


def logged(instance):
    return {name: values[-1] for name, values in instance._metrics["train"].items()}


def trl_inputs(data):
    masks = {"attention_mask": data.attended.long(), "completion_mask": data.completion.long()}
    return {"input_ids": data.ids, **masks}


DPO_CALLS = [
    *(([kind], {}) for kind in TRL_TYPES),
    *(
        ([kind], {"f_divergence_type": divergence, "beta": 0.05})
        for kind in TYPES_OF_A_DIFFERENCE
        for divergence in ("forward_kl", "js_divergence", "alpha_divergence")
    ),
    *(
        (["sigmoid"], {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": alpha})
        for alpha in (-0.5, 0.9, 1.0, 1.5)
    ),
    *(
        ([kind], {"ld_alpha": x})
        for kind in ("sigmoid", "ipo", "aot", "nca_pair")
        for x in (0.0, 0.4)
    ),
    *(([kind], {"use_weighting": True}) for kind in ("sigmoid", "sppo_hard", "sft")),
    *(([kind], {"beta": BETAS}) for kind in (*TYPES_OF_A_DIFFERENCE, *TYPES_OF_EACH_SIDE)),
    (["sigmoid", "bco_pair", "sft"], {"loss_weights": [0.8, 0.2, 1.5]}),
    (["hinge"], {"loss_weights": [0.25]}),
    (
        ["discopop", "udpo", "sft"],
        {"loss_weights": [0.5, 2.0, 0.1], "discopop_tau": 1.7, **EXTENSIONS},
    ),
]


@pytest.mark.parametrize(("types", "options"), DPO_CALLS, ids=str)
def test_trl_dpo(data, types, options):
    options = {"beta": 0.3, "label_smoothing": 0.15 * any(t in SMOOTHED for t in types), **options}
    settings = {
        "loss_weights": [1.0] * len(types),
        "f_divergence_type": "reverse_kl",
        "f_alpha_divergence_coef": 0.5,
        "ld_alpha": None,
        "use_weighting": False,
        **options,
    }
    args = SimpleNamespace(
        discopop_tau=settings.pop("discopop_tau", 0.05), gradient_checkpointing_kwargs=None
    )
    model, reference = (Model(x @ data.weight.T) for x in (data.hidden, data.other))
    theirs = trainer(
        "trl.DPOTrainer", model, ref_model=reference, loss_types=types, args=args, **settings
    )
    loss = theirs._compute_loss(model, trl_inputs(data), False)
    ours = fa.dpo_loss(
        data.policy, data.labels, data.reference, loss_type=types, shift=True, **options
    )
    assert_same(data, ours, loss, logged(theirs), PAIR_METRICS)


@pytest.mark.parametrize(("kind", "offset"), [("kto", 3), ("kto", -3), ("apo_zero_unpaired", None)])
def test_trl_kto(data, kind, offset):
    options = {"beta": 0.3, "loss_type": kind, "desirable_weight": 1.3, "undesirable_weight": 0.6}
    desirable = torch.tensor([1, 0, 0, 1, 1, 1, 0, 1]).bool()
    model, reference = (Model(x @ data.weight.T) for x in (data.hidden, data.other))
    args = SimpleNamespace(gradient_checkpointing_kwargs=None)
    has_kl = offset is not None
    theirs = trainer(
        "trl.KTOTrainer", model, ref_model=reference, calculate_KL=has_kl, args=args, **options
    )
    mismatched = {model: torch.randn(8) + (offset or 0), reference: torch.randn(8)}
    theirs._compute_kl_logps = lambda scorer, batch: mismatched[scorer]
    loss = theirs._compute_loss(model, {**trl_inputs(data), "label": desirable}, False)
    kl = mismatched[model] - mismatched[reference] if has_kl else None
    ours = fa.kto_loss(
        data.policy, data.labels, data.reference, desirable, kl=kl, shift=True, **options
    )
    names = [name for name in PAIR_METRICS if name != "rewards/accuracies"]
    assert_same(data, ours, loss, logged(theirs), [*names, "kl"])


def trl_reference_free(data, path, **settings):
    model = Model(data.hidden @ data.weight.T)
    columns = {"input_ids": data.ids, "attention_mask": data.attended.long(), "labels": data.labels}
    batch = {
        f"{side}_{name}": half
        for name, values in columns.items()
        for side, half in zip(("chosen", "rejected"), values.chunk(2), strict=True)
    }
    theirs = trainer(path, model, pad_token_id=0, padding_value=0, **settings)
    return theirs.get_batch_loss_metrics(model, batch)


@pytest.mark.filterwarnings("ignore:.*trl.experimental")
class TestTrlReferenceFree:
    @pytest.mark.parametrize(
        ("kind", "smoothing"), [("sigmoid", 0.0), ("sigmoid", 0.2), ("hinge", 0.0), ("ipo", 0.0)]
    )
    def test_cpo(self, data, kind, smoothing):
        options = {"beta": 0.3, "loss_type": kind, "label_smoothing": smoothing, "cpo_alpha": 0.7}
        theirs = trl_reference_free(data, "trl.experimental.cpo.CPOTrainer", alpha=0.0, **options)
        ours = fa.cpo_loss(data.policy, data.labels, shift=True, **options)
        assert_same(data, ours, *theirs, [*PAIR_METRICS, "nll_loss"])

    @pytest.mark.parametrize(("nll", "alpha"), [(0.0, 0.0), (0.4, 0.0), (0.0, 0.6), (0.0, -0.6)])
    def test_simpo(self, data, nll, alpha):
        options = {"beta": 2.0, "label_smoothing": 0.1, "cpo_alpha": nll}
        settings = {"loss_type": "simpo", "simpo_gamma": 0.8, "alpha": alpha, **options}
        theirs = trl_reference_free(data, "trl.experimental.cpo.CPOTrainer", **settings)
        ours = fa.simpo_loss(
            data.policy, data.labels, gamma=0.8, alphapo_alpha=alpha, shift=True, **options
        )
        assert_same(data, ours, *theirs, PAIR_METRICS)

    def test_orpo(self, data):
        theirs = trl_reference_free(data, "trl.experimental.orpo.ORPOTrainer", beta=0.4)
        labels = data.ids.masked_fill(~data.attended, -100)
        ours = fa.orpo_loss(data.policy, labels, beta=0.4, prompt_mask=~data.completion, shift=True)
        names = [*PAIR_METRICS, "nll_loss", "log_odds_ratio", "log_odds_chosen"]
        assert_same(data, ours, *theirs, names)


@pytest.mark.parametrize("margin", [None, torch.tensor([0.5, -1.0, 0.0, 2.0])])
@pytest.mark.parametrize("centering", [None, 0.01])
def test_trl_reward(data, margin, centering):
    scores = [data.hidden[:, -1] @ data.weight[:1].T for _ in range(2)]
    args = SimpleNamespace(center_rewards_coefficient=centering)
    theirs = trainer("trl.RewardTrainer", Model(scores[0]), args=args)
    inputs = {"attention_mask": data.attended, **({} if margin is None else {"margin": margin})}
    loss = theirs.compute_loss(theirs.model, inputs)
    ours = fa.reward_loss(scores[1], margin=margin, center_rewards_coefficient=centering or 0.0)
    assert_same(data, ours, loss, logged(theirs), ours.metrics)


def liger(name, **options):
    module = pytest.importorskip("liger_kernel.chunked_loss")
    return getattr(module, f"LigerFusedLinear{name}Loss")(compiled=False, **options)


def shifted(data):
    """Liger's labels are shifted by the caller."""
    return data.labels.roll(-1, 1)


@pytest.mark.parametrize("kind", LIGER_TYPES)
def test_liger_dpo_types(data, kind):
    options = {"beta": 0.3, "loss_type": kind, "label_smoothing": 0.15 * (kind in SMOOTHED)}
    labels, frozen = shifted(data), data.weight.detach()
    loss, _ = liger("DPO", **options)(data.weight, data.hidden, labels, None, data.other, frozen)
    assert_same(data, fa.dpo_loss(data.policy, labels, data.reference, **options), loss)


def test_liger_dpo_with_nll(data):
    labels, frozen = shifted(data), data.weight.detach()
    theirs = liger("DPO", compute_nll_loss=True, alpha=0.6)
    loss, _ = theirs(data.weight, data.hidden, labels, None, data.other, frozen)
    mix = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.6]}
    assert_same(data, fa.dpo_loss(data.policy, labels, data.reference, **mix), loss)


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("CPO", {}, {}),
        ("CPO", {"alpha": 0.3, "label_smoothing": 0.2}, {"cpo_alpha": 0.3, "label_smoothing": 0.2}),
        ("SimPO", {}, {"cpo_alpha": 1.0}),
        ("SimPO", {"compute_nll_loss": False, "beta": 2.0}, {"beta": 2.0}),
        ("ORPO", {}, {}),
    ],
)
def test_liger_reference_free(data, name, settings, options):
    loss, _ = liger(name, **settings)(data.weight, data.hidden, shifted(data))
    ours = getattr(fa, f"{name.lower()}_loss")(data.policy, shifted(data), **options)
    assert_same(data, ours, loss)


@pytest.mark.parametrize("kl", [None, torch.tensor([0.7])])
def test_liger_kto(data, kl):
    labels, desirable = shifted(data), torch.tensor([1, 0, 0, 1, 1, 1, 0, 1]).bool()
    frozen = {"ref_input": data.other, "ref_weight": data.weight.detach()}
    theirs = liger("KTO", use_ref_model=True)
    loss, _ = theirs(data.hidden, data.weight, labels, None, desirable, kl=kl, **frozen)
    ours = fa.kto_loss(data.policy, labels, data.reference, desirable, kl=0.0 if kl is None else kl)
    assert_same(data, ours, loss)
