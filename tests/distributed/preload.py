"""What the fork server imports, so that each rank need not."""

import gc

import transformers.models.llama.modeling_llama  # noqa: F401
import trl.trainer.dpo_trainer  # noqa: F401

import tests.integrations.trl.trainers  # noqa: F401

# A rank's first collection would otherwise touch, and so copy, every page of these.
gc.freeze()
