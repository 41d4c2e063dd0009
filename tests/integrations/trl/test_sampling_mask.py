"""GRPO with vLLM's sampling mask, and a stand-in for vLLM that samples from the top K."""

from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
import trl
from torch.testing import assert_close
from trl.trainer import grpo_trainer, utils

from fastalign.integrations.trl import contract, patch
from tests.integrations.models import VOCAB, assert_same_gradients, batch, gradients, tiny_model
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import make_trainer

TEMPERATURE = 1.5


def vllm(model, return_sampling_mask, **_):
    generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def sample(prompt, length):
        ids, logprobs, supports = [], [], []
        for place in range(length):
            logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, -1] / TEMPERATURE
            values, support = logits.topk(3 + place)
            drawn = torch.randint(len(support), (), generator=generator)
            ids.append(int(support[drawn]))
            logprobs.append([float(values.log_softmax(0)[drawn]) + 0.1])
            supports.append(support.tolist())
        return ids, logprobs, supports

    def generate(prompts, **_):
        rows = [sample(prompt, 2 + row % 2) for row, prompt in enumerate(prompts)]
        ids, logprobs, supports = map(list, zip(*rows, strict=True))
        return prompts, ids, logprobs, None, supports

    assert return_sampling_mask
    return MagicMock(generate=generate, return_sampling_mask=True)


def test_patched_steps_match_stock_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo_trainer, "VLLMGeneration", vllm)
    monkeypatch.setattr(grpo_trainer, "is_vllm_available", lambda **_: True)

    options = {"use_vllm": True, "vllm_mode": "colocate", "top_k": 5, "num_iterations": 2}
    build = partial(make_trainer, "GRPO", tmp_path, temperature=TEMPERATURE, **options)
    expected = train(build(tiny_model("gemma2")))
    trainer = patch(build(tiny_model("gemma2")), share_prefixes=True)
    monkeypatch.delattr(utils, "_ChunkedLogProbFunction")
    assert_same_training(got := train(trainer), expected)
    # Over the whole vocabulary the sampler's log-probs would be further off.
    assert got[1][0]["sampling/sampling_logp_difference/max"] == pytest.approx(0.1, abs=1e-4)


def test_both_keywords_of_the_head(tmp_path):
    trainer, inputs = make_trainer("RLOO", tmp_path, temperature=0.7), batch()
    support = (inputs["input_ids"][..., None] + torch.tensor([9, 0, 30, 55])) % VOCAB
    support[::2, :, -1] = -1
    inputs |= {"support_ids": support, "score_ids": support[..., 1:], "fused_lm_head": True}

    def run():
        output = trainer.model(**inputs)
        loss = output.loss + output.score_log_probs.cos().mean() + output.entropy.mean()
        return dict(output), gradients(trainer.model, loss)

    expected = run()
    patch(trainer)
    got = run()
    assert_close(got[0], expected[0])
    assert_same_gradients(got[1], expected[1])


@pytest.mark.filterwarnings("ignore:fastalign is tested up to")
def test_a_newer_trl_must_read_a_support_alike(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    assert contract.check_trl() == frozenset()
    stock = utils._ChunkedLogProbFunction.apply
    ignoring = MagicMock(apply=lambda *args: stock(*args[:-2], None, args[-1]))
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", ignoring)
    with pytest.raises(NotImplementedError, match="its head takes or returns something else"):
        contract.check_trl()
