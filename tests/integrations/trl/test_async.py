"""`AsyncGRPOTrainer`, with stored rollouts for vLLM and SDPA for its GPU attention kernel."""

import itertools
import queue
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from trl.trainer import async_grpo_trainer as module

from fastalign.integrations.trl import patch
from tests.integrations.trl.trainers import assert_same_training, make_trainer, train, train_patched


def attend(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    spans = (itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k))
    for own, path in zip(*spans, strict=True):
        q, k, v = query[slice(*own)], key[slice(*path)], value[slice(*path)]
        sees = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads = (x.transpose(0, 1) for x in (q, k, v))
        parts.append(F.scaled_dot_product_attention(*heads, sees, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


def worker(*_, **__):
    rollouts, random = queue.Queue(), np.random.default_rng(0)
    for row in range(40):
        ids = np.concatenate([np.arange(5, 9) + row // 2, random.integers(3, 90, 2 + row % 3)])
        sample = module.RolloutSample(
            prompt=[],
            completion=[],
            input_ids=ids,
            completion_mask=np.arange(len(ids)) >= 4,
            old_log_probs=np.full(len(ids), -6.0),
            sampling_mask=np.zeros(0, int),
            sampling_mask_counts=np.zeros(len(ids), int),
            sampler_ids=np.zeros((len(ids), 0), int),
            sampler_log_probs=np.zeros((len(ids), 0)),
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
    monkeypatch.setattr(module, "AsyncRolloutWorker", worker)
    monkeypatch.setattr(
        module, "_flash_attn", lambda: SimpleNamespace(flash_attn_varlen_func=attend)
    )
    monkeypatch.setattr(module.AsyncGRPOTrainer, "_sync_weight", lambda _: None)
    options = {"score_centering": False, "token_budget": 24, "temperature": 1.5}
    return lambda: make_trainer("AsyncGRPO", tmp_path, **options)


def test_patched_steps_match_stock_ones(build):
    assert_same_training(train_patched(build()), train(build()), apart_from=("perf/",))


def test_refusals(build, monkeypatch):
    trainer = build()
    with pytest.raises(NotImplementedError, match="shares their prefixes itself"):
        patch(trainer, share_prefixes=True)
    for name, value in (("score_centering", True), ("top_k", 5)):
        with monkeypatch.context() as changed:
            changed.setattr(trainer.args, name, value)
            with pytest.raises(NotImplementedError, match=name):
                patch(trainer)
