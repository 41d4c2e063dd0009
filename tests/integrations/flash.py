"""Plain PyTorch in place of flash-attn's two kernels, under Transformers' own code around them."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as utils


def use_stand_in(monkeypatch):
    """Returns a list that grows with each sequence attended to."""
    calls = []

    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
        calls.append(q.shape)
        behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        sees = (behind >= 0) | (not causal)
        if window_size[0] >= 0:
            sees &= behind.abs() <= window_size[0]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, sees, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    def varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
    ):
        options = dropout_p, softmax_scale, causal, window_size
        spans = pairwise(cu_seqlens_q.tolist())
        return torch.cat([dense(*(x[None, a:b] for x in (q, k, v)), *options)[0] for a, b in spans])

    kernels = dense, varlen, None, utils._pad_input, utils._unpad_input
    keywords = utils._lazy_define_process_function(varlen), dict
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda *_, **__: (kernels, keywords))
    return calls
