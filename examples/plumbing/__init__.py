"""What the example trainers share, so that each of them holds little more than its loss.

- `files`, `cells`, `layouts`, `data`: from `--data` to `samples`.
- `generated`, `pictures`: the default data.
- `chat`, `images`, `tokens`, `batches`: from samples to a model's inputs.
- `networks`, `models`, `preferences`: the policy, its reference, reward models and margins.
- `sampling`, `verifiers`, `user_reward`, `rollouts`, `replay`: completions and their rewards.
- `options`, `trainer`, `processes`: the command line and the optimization loop, on any devices.
- `run`, `checkpoints`: the output folder, and resuming from it.
"""

import os

# On a CPU, faulting in fresh 4 KiB pages for activations and gradients is a large part of a step.
# torch reads this at its first allocation, and then asks for huge pages.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
