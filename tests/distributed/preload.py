"""What the fork server imports, so that each rank need not."""

import gc
import importlib

import trl.trainer.dpo_trainer  # noqa: F401

import tests.integrations.trl.trainers  # noqa: F401

for family in ("cohere", "gemma2", "inkling", "llama", "mistral", "phi"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")

# A rank's first collection would otherwise touch, and so copy, every page of these.
gc.freeze()
