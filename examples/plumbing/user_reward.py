"""`--reward MODULE:NAME`: a user's function, called as TRL's GRPO trainer calls it."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from .samples import Sample

_OURS = ("prompts", "completions", "completion_ids")


def load(name: str, prompts: list[Sample]) -> Callable[[list[Sample]], dict[str, Tensor]]:
    columns = sorted({key for prompt in prompts for key in prompt.row} - {"prompt", *_OURS})
    sys.path.append("")  # the working folder
    try:
        function = pkgutil.resolve_name(name)
        inspect.signature(function).bind(**dict.fromkeys([*_OURS, *columns]))
    except Exception as error:
        expected = f"MODULE:NAME of a function that takes {', '.join([*_OURS, *columns])}"
        raise SystemExit(f"--reward {name}: {error!r}; expected {expected}") from None

    def judge(samples: list[Sample]) -> dict[str, Tensor]:
        replies = [[{"role": "assistant", "content": s.completion}] for s in samples]
        chat = not isinstance(prompts[0].prompt, str)
        result = function(
            prompts=[s.prompt for s in samples],
            completions=replies if chat else [s.completion for s in samples],
            completion_ids=[list(s.completion_ids) for s in samples],
            **{key: [s.row.get(key) for s in samples] for key in columns},
        )
        with contextlib.suppress(TypeError, ValueError):
            rewards = torch.tensor([0.0 if x is None else float(x) for x in result])
            if len(rewards) == len(samples) and rewards.isfinite().all():
                unscored = torch.tensor([float(x is None) for x in result])
                return {"reward": rewards, "unscored": unscored}
        expected = f"a list of {len(samples)} finite numbers, one for each completion"
        raise SystemExit(f"--reward {name} returned {result!r:.200}; expected {expected}")

    return judge
