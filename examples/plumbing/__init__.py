"""What the example trainers share, so that each of them holds little more than its loss.

- `files`, `cells`, `layouts`, `tokens`, `data`: from `--data` to token ids.
- `generated`: the default data.
- `models`, `preferences`: the policy, its reference, reward models and margins.
- `sampling`, `verifiers`, `rollouts`, `replay`: completions and their rewards.
- `options`, `trainer`, `run`: the command line, the optimization loop and the output folder.
"""

import os

# On a CPU, faulting in fresh 4 KiB pages for activations and gradients is a large part of a step.
# torch reads this at its first allocation, and then asks for huge pages.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
