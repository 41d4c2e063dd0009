"""Made `examples/`: interrupted runs of that release's examples, and their unbroken curves.

mkdir /tmp/release && git archive f131e67 | tar -x -C /tmp/release
python tests/release/f131e67/make_runs.py /tmp/release
"""

import contextlib
import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

RUNS = {
    "dpo": "dpo --precompute-reference",
    "dpo_lora": "dpo --lora 2",
    "sft": "sft --packed",
    "reward_lora": "reward --lora 2",
    "ppo": "ppo --sft-weight 1 --batch-size 8",
    "is_reshape": "is_reshape --online --buffer-size 6 --group-size 2 --replays 2",
}
SHARED = "--model model --data data.jsonl --steps 5 --batch-size 4 --lr 3e-3 --precision fp32"
SHARED += " --max-completion-tokens 8 --save-every 2"


def main(release):
    sys.path[:0] = [release, f"{release}/examples"]
    import torch
    import transformers

    from plumbing.options import Options
    from plumbing.run import Run
    from plumbing.trainer import Trainer
    from tests.examples import conftest, runs

    folder = Path(__file__).resolve().parent / "examples"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    # The answers are words: which number a random model's noise "answers" is up to the verifier.
    runs.write_rows(Path("data.jsonl"), [row | {"answer": "yes"} for row in runs.PAIRS])
    conftest.save_tiny_model("model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4}  # to keep the files small
    config = transformers.AutoConfig.from_pretrained("model", **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    Run.plot = lambda self: None

    batch = Trainer._batch

    def stop_at_step_4(self, items, step):
        if step == 4:
            raise KeyboardInterrupt
        return batch(self, items, step)

    curves = {}
    for name, command in RUNS.items():
        command = [command.split()[0], *SHARED.split(), *command.split()[1:]]
        command += [] if command[0] == "reward" else ["--backend", "torch"]
        runs.main(*command, "--output", "unbroken")
        curves[name] = runs.metrics(Path("unbroken"))
        shutil.rmtree("unbroken")
        stopping = mock.patch.object(Trainer, "_batch", stop_at_step_4)
        with stopping, contextlib.suppress(KeyboardInterrupt):
            runs.main(*command, "--output", name)
    Path("curves.json").write_text(json.dumps(curves) + "\n")

    flags = {}
    for name in ("sft", "reward", "dpo", "grpo", "ppo", "is_reshape"):
        parsing = mock.patch.object(Options, "parse", autospec=True, side_effect=SystemExit)
        with parsing as parse, contextlib.suppress(SystemExit):
            importlib.import_module(f"train_{name}").main([])
        flags[name] = {
            action.option_strings[0]: {
                field: getattr(action, field) for field in ("dest", "nargs", "default", "choices")
            }
            for action in parse.call_args.args[0]._actions[1:]  # without --help
        }
    Path("flags.json").write_text(json.dumps(flags) + "\n")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
