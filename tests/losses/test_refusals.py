"""An option that is out of range, or that a loss would ignore, gets an error that names it."""

import math

import pytest
import torch

import fastalign as fa
from tests.losses.cases import LOSSES, draw

ONES = torch.ones(6, 6)
UNSMOOTHED = ["hinge", "ipo", "sigmoid_norm", "discopop", "nca_pair", "bco_pair", "sppo_hard"]
UNSMOOTHED += ["apo_zero", "apo_down", "sft"]
OF_EACH_SIDE = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired"]

BAD_VALUES = [
    *(
        ("dpo", {"loss_type": kind, "label_smoothing": 0.1}, "would ignore label_smoothing")
        for kind in [*UNSMOOTHED, UNSMOOTHED]
    ),
    *(
        ("dpo", {"loss_type": ["sigmoid", kind], "f_divergence_type": "forward_kl"}, "holds only")
        for kind in OF_EACH_SIDE
    ),
    *(
        ("dpo", {"loss_type": kind, "beta": beta}, "a beta for each pair")
        for kind in ("aot", "aot_unpaired", ["sigmoid", "aot"], "sft")
        for beta in (torch.ones(3), fa.DynamicBeta(torch.ones(3)))
    ),
    ("dpo", {"loss_type": "dpo"}, "loss_type must be one of 'sigmoid', .*; got 'dpo'"),
    ("dpo", {"loss_type": ["sigmoid", ["ipo"]]}, "loss_type must be one of"),
    ("own_pairs", {"label_smoothing": 0.1}, "would ignore label_smoothing"),
    ("own_pairs", {"discopop_tau": 0.1}, "would ignore discopop_tau"),
    ("own_pairs", {"f_divergence_type": "forward_kl"}, "holds only for"),
    ("dpo", {"loss_type": lambda pairs: pairs.log_ratios}, r"returned shape \[2, 3\].*\[3\]"),
    ("dpo", {"loss_type": "exo_pair"}, "needs label_smoothing > 0"),
    ("dpo", {"label_smoothing": 0.5}, "label_smoothing must be finite and ≥ 0 and < 0.5"),
    ("dpo", {"loss_weights": [1.0, 2.0]}, r"one number for each of \['sigmoid'\]"),
    ("dpo", {"loss_weights": 1.0}, "must be a list"),
    ("dpo", {"loss_weights": [-1.0]}, "each of loss_weights must be finite and ≥ 0"),
    ("dpo", {"f_divergence_type": "kl"}, "f_divergence_type must be one of"),
    ("dpo", {"f_alpha_divergence_coef": 0.3}, "would ignore f_alpha_divergence_coef"),
    (
        "dpo",
        {"loss_type": "sft", "f_divergence_type": "forward_kl"},
        "would ignore f_divergence_type",
    ),
    ("dpo", {"ld_alpha": 1.5}, "ld_alpha must be finite and ≥ 0 and ≤ 1"),
    ("dpo", {"loss_type": "sft", "ld_alpha": 0.5}, "would ignore ld_alpha"),
    ("dpo", {"loss_type": "aot", "use_weighting": True}, "sorts the batch"),
    ("dpo", {"discopop_tau": 0.1}, "would ignore discopop_tau"),
    ("dpo", {"loss_type": "discopop", "discopop_tau": 0}, "discopop_tau must be finite and > 0"),
    ("dpo", {"nll_normalizer": 5}, "would ignore nll_normalizer"),
    ("dpo", {"loss_type": "sft", "nll_normalizer": -5}, "nll_normalizer must be finite and ≥ 0"),
    ("wpo", {"policy": fa.TokenStats(ONES)}, "needs the log_sum_sq_probs of policy"),
    ("ld", {"reference": ONES[0]}, "Pass its per-token log-probs"),
    ("kto", {"loss_type": "sigmoid"}, "loss_type must be one of"),
    ("kto", {"loss_type": "apo_zero_unpaired", "kl": 0.0}, "would ignore kl"),
    ("kto", {"process_group": object(), "kl": None}, "process_group averages kl"),
    ("kto", {"kl": None}, "or kl=0.0 for no baseline"),
    ("kto", {"kl": torch.zeros(3, 4)}, r"kl has shape \[3, 4\]"),
    ("kto", {"kl": math.nan}, "kl must be finite"),
    ("kto", {"desirable_weight": -1}, "desirable_weight must be finite and ≥ 0"),
    ("kto", {"desirable": ONES[0, :1] > 0}, r"shape \[1\] but labels has shape \[6, 6\]"),
    ("kto", {"desirable": ONES[:, :1] > 0}, r"expected .* shape \[6\]"),
    ("cpo", {"loss_type": "simpo"}, "loss_type must be one of"),
    ("cpo", {"loss_type": "hinge", "label_smoothing": 0.1}, "would ignore label_smooth"),
    ("cpo", {"loss_type": "ipo", "label_smoothing": 0.1}, "would ignore label_smooth"),
    ("cpo", {"cpo_alpha": -1.0}, "cpo_alpha must be finite and ≥ 0"),
    ("cpo", {"nll_normalizer": -1}, "nll_normalizer must be finite and ≥ 0"),
    ("simpo", {"nll_normalizer": 3}, "would ignore nll_normalizer"),
    ("simpo", {"gamma": -0.5}, "gamma must be finite and ≥ 0"),
    ("simpo", {"alphapo_alpha": math.nan}, "alphapo_alpha must be finite"),
    ("simpo", {"label_smoothing": 0.5}, "label_smoothing must be"),
    ("orpo", {"prompt_mask": ONES[0]}, r"shape \[6\] but labels has shape \[6, 6\]"),
    ("sft", {"label_smoothing": 0.1}, "label_smoothing needs the mean_logprobs of policy"),
    ("sft", {"z_loss": 0.1}, "z_loss needs the logsumexp of policy"),
    ("sft", {"z_loss": 0.1, "policy": fa.TokenStats(ONES)}, "z_loss needs the logsumexp"),
    ("sft", {"label_smoothing": 1.1}, "label_smoothing must be finite and ≥ 0 and ≤ 1"),
    ("sft", {"z_loss": -1}, "z_loss must be finite and ≥ 0"),
    ("sft", {"loss_type": "dft", "label_smoothing": 0.1}, "would ignore label_smoothing"),
    ("sft", {"loss_type": "focal"}, "loss_type must be one of"),
    ("sft", {"aggregation": "sum"}, "aggregation must be one of"),
    ("sft", {"weights": torch.ones(2, 1)}, r"weights has shape \[2, 1\].*\[6, 6\]"),
    ("grpo", {"advantages": ONES[:, :1, None]}, r"\[6, 1, 1\].*\[6, 6\]"),
    ("grpo", {"advantages": ONES[:, :1]}, r"advantages has shape \[6, 1\]"),
    ("grpo", {"weights": torch.ones(7)}, r"weights has shape \[7\]"),
    ("grpo", {"old_logprobs": ONES[0]}, "a log-prob for each token"),
    ("gmpo", {"old_logprobs": ONES[0]}, "a log-prob for each token"),
    ("gspo", {"old_logprobs": ONES[0], "kl_ratio_correction": True}, "for each token"),
    ("grpo", {"reference": ONES[0]}, "a log-prob for each token"),
    ("grpo", {"reference": None}, "without a reference"),
    ("reinforce", {"reference": None, "kl_coef": 0, "kl_estimator": "k1"}, "a reference"),
    ("grpo", {"entropy_coef": 0.1}, "needs the entropy"),
    ("grpo", {"loss_type": "ppo"}, "loss_type, if not a function, must be one of"),
    ("grpo", {"max_completion_length": 9}, "would ignore max_completion_length"),
    ("dr_grpo", {"max_completion_length": 0}, "max_completion_length must be finite and ≥ 1"),
    ("own_tokens", {"epsilon": 0.1}, "would ignore epsilon"),
    ("own_tokens", {"level": "sequence"}, "would ignore level"),
    ("own_tokens", {"old_logprobs": ONES[0]}, "a log-prob for each token"),
    ("own_tokens", {"loss_type": lambda x: x.logprobs.mean()}, r"returned shape \[\].*\[6, 6\]"),
    ("own_tokens", {"loss_type": lambda x: x.sequence_sum(x.logprobs[0])}, r"x has shape \[6\]"),
    ("grpo", {"level": "word"}, "level must be one of"),
    ("grpo", {"aggregation": "mean"}, "aggregation must be one of"),
    ("grpo", {"kl_estimator": "k4"}, "kl_estimator must be one of"),
    ("grpo", {"kl_coef": -1}, "kl_coef must be finite and ≥ 0"),
    ("grpo", {"epsilon": math.nan}, "epsilon must be finite"),
    ("grpo", {"dual_clip": 0.5}, "dual_clip must be finite and > 1"),
    ("grpo", {"sapo_temperatures": (1, 1)}, "would ignore sapo_temperatures"),
    ("sapo", {"epsilon_high": 0.3}, "would ignore epsilon_high"),
    ("sapo", {"vespo_k": (1, 1)}, "would ignore vespo_k"),
    ("cispo", {"epsilon": 0.1}, "would ignore epsilon"),
    ("cispo", {"epsilon_high": 0.28}, "cap epsilon_high must be finite and ≥ 1"),
    ("gmpo", {"dual_clip": 3}, "would ignore dual_clip"),
    ("vespo", {"level": "token"}, "would ignore level"),
    ("is_token", {"gamma": 1.5}, "gamma must be finite and ≥ 0 and ≤ 1"),
    ("is_token", {"gamma": torch.tensor(1.5)}, "gamma must be finite and ≥ 0 and ≤ 1"),
    ("is_token", {"gamma": ONES[0]}, "expected a scalar"),
    ("is_token", {"gamma": "auto"}, "'adaptive'"),
    ("is_token", {"min_ess": 0.5}, "would ignore min_ess"),
    ("is_token", {"max_weight": 0}, "max_weight must be finite and > 0"),
    ("is_sequence", {"max_weight": 2}, "both max_weight and max_weight_quantile"),
]
BAD_TYPES = [
    ("kto", {"desirable": -ONES[0].long()}, "expected one of bool"),
    ("kto", {"beta": fa.DynamicBeta(torch.zeros(3))}, "KTO has no pairs"),
    ("own_tokens", {"loss_type": lambda x: x.live}, "returned a tensor of torch.bool"),
    ("own_tokens", {"loss_type": lambda x: None}, "returned <class 'NoneType'>"),
    ("sapo", {"sapo_temperatures": 1.0}, "two numbers"),
    ("ppo", {"old_logprobs": None}, "old_logprobs is None"),
    ("is_token", {"old_logprobs": None}, "old_logprobs is None"),
    ("dpo", {"loss_type": []}, "loss_type"),
    ("dpo", {"loss_type": None}, "loss_type"),
    ("dpo", {"loss_type": lambda pairs: 1.0}, "loss_type"),
    ("dpo", {"use_weighting": "no"}, "use_weighting"),
    ("dpo", {"ld_alpha": "0.5"}, "ld_alpha"),
]


@pytest.mark.parametrize(
    ("error", "name", "options", "message"),
    [*((ValueError, *x) for x in BAD_VALUES), *((TypeError, *x) for x in BAD_TYPES)],
)
def test_it_is_refused(error, name, options, message):
    (data, _), options = draw(), dict(options)
    with pytest.raises(error, match=message):
        LOSSES[name](options.pop("policy", data.hidden), data.other, data, **options)
