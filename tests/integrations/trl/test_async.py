"""`AsyncGRPOTrainer`, with stored rollouts for vLLM and SDPA for its GPU attention kernel."""

import itertools
import queue
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from trl.trainer import async_grpo_trainer as module

from fastalign.integrations.trl import patch
from tests.integrations.steps import assert_same_training, train
from tests.integrations.trl.trainers import make_trainer


def attend(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    spans = (itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k))
    for own, path in zip(*spans, strict=True):
        q, k, v = query[slice(*own)], key[slice(*path)], value[slice(*path)]
        sees = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads = (x.transpose(0, 1) for x in (q, k, v))
        parts.append(F.scaled_dot_product_attention(*heads, sees, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


def worker(truncates, centres):
    """The sampler's likeliest tokens include one that truncation has taken out."""
    rollouts, random = queue.Queue(), np.random.default_rng(0)
    for row in range(40):
        ids = np.concatenate([np.arange(5, 9) + row // 2, random.integers(3, 90, 2 + row % 3)])
        likeliest = (ids[:, None] + np.array([0, 4, 9, 2]))[:, : 4 * centres]
        counts = (np.arange(len(ids)) >= 4) * (3 + np.arange(len(ids)) % 2) * truncates
        sets = (ids[:, None] + np.array([9, 0, 4, 7]))[np.arange(4) < counts[:, None]]
        logprobs = np.array([-1.5, -2.0, -2.5, -np.inf if truncates else -3.0])[: 4 * centres]
        sample = module.RolloutSample(
            prompt=[],
            completion=[],
            input_ids=ids,
            completion_mask=np.arange(len(ids)) >= 4,
            old_log_probs=np.full(len(ids), -1.5 if truncates else -6.0),
            sampling_mask=sets,
            sampling_mask_counts=counts,
            sampler_ids=likeliest,
            sampler_log_probs=np.tile(logprobs, (len(ids), 1)),
            advantage=random.normal(),
            model_version=0,
            group_id=row // 2,
            metrics={},
        )
        rollouts.put(sample)
    return MagicMock(rollout_buffer=rollouts, metrics_queue=queue.Queue(), _loop_kwargs={})


@pytest.fixture
def build(tmp_path, monkeypatch):
    for name in ("AsyncVLLMClient", "WeightTransferClient"):
        monkeypatch.setattr(module, name, MagicMock())
    monkeypatch.setattr(module, "get_peak_flops_per_device", lambda *_: None)
    monkeypatch.setattr(module, "_flash_attn", lambda: MagicMock(flash_attn_varlen_func=attend))
    monkeypatch.setattr(module.AsyncGRPOTrainer, "_sync_weight", lambda _: None)

    def make(truncates=False, centres=False):
        rollouts = worker(truncates, centres)
        monkeypatch.setattr(module, "AsyncRolloutWorker", MagicMock(return_value=rollouts))
        options = {"score_centering": centres, "top_k": 4 * truncates, "temperature": 1.5}
        return make_trainer("AsyncGRPO", tmp_path, token_budget=24, **options)

    return make


@pytest.mark.parametrize(("truncates", "centres"), [(False, False), (False, True), (True, True)])
def test_patched_steps_match_stock_ones(truncates, centres, build, monkeypatch):
    expected, trainer = train(build(truncates, centres)), patch(build(truncates, centres))
    monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")
    assert_same_training(train(trainer), expected, apart_from=("perf/",))


def test_sharing_is_refused(build):
    with pytest.raises(NotImplementedError, match="shares prefixes itself"):
        patch(build(), share_prefixes=True)
