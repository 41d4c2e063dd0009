"""ZeRO-3, whose parameters are empty except while their own module runs."""

import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F

import fastalign
from fastalign.integrations import hf
from fastalign.integrations.trl import patch
from tests.budget import LONG
from tests.distributed.test_wrappers import my_batch, summed_gradients
from tests.integrations import models
from tests.integrations.models import MODELS, own_logprobs, tiny_model, uneven_sum
from tests.integrations.trl.trainers import make_trainer

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 10_000,
    },
}


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.usefixtures("fresh_ranks")
def test_zero3(tmp_path):
    os.environ |= {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(tmp_path)}
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    # Gloo serves as well as the shared-memory all-reduce, which would have to be compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    teacher, *_ = deepspeed.initialize(model=tiny_model("phi", seed=1), config=CONFIG)
    teacher.eval()

    kinds = ["biased", "tied", "head lora", "saved head", "trl", "patch", "plain"]
    for kind in kinds + ["trimmed", "lora"] * LONG:
        if kind == "trl":
            model, alone = patch(make_trainer("DPO", tmp_path)).model, tiny_model()
            alone.load_state_dict(model.state_dict())
        elif kind == "patch":
            model, alone = hf.patch(tiny_model()).train(), tiny_model()
        else:
            model, alone = MODELS[kind](), MODELS[kind]()
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = torch.optim.SGD(trained.values(), lr=0)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
        for step in range(3):
            inputs = my_batch(step, idle=step == 2)
            own = own_logprobs(alone, **inputs)
            if kind == "trl":
                found = F.pad(engine(**inputs, fused_lm_head=True).log_probs, (1, 0))
            elif kind == "patch":
                own, found = -own.sum()[None], engine(**inputs, num_items_in_batch=1).loss[None]
            elif kind == "plain":  # distilled, with no cache, so that backward reads the teacher
                own = models.own_divergence(alone, tiny_model("phi", seed=1), **inputs)
                found = hf.token_divergence(engine, teacher=teacher, cache_bytes=0, **inputs)
            else:
                found = hf.token_logprobs(engine, **inputs)
            expected = summed_gradients(alone, uneven_sum(own))
            engine.backward(2 * uneven_sum(found))
            got = {name: safe_get_full_grad(trained[name]) for name in expected}
            models.assert_same_gradients(got, expected)
            engine.step()
        with pytest.raises(ValueError, match="ZeRO-3"):
            fastalign.LazyLogits(torch.ones(2, 16), model.get_output_embeddings().weight)
