"""Turns a run folder of format 1 or 2 into one that today's examples resume.

    python scripts/upgrade_run.py OLD NEW

OLD is only read. NEW gets its files and a `checkpoint-STEP`, and the command is printed.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES))

import data  # noqa: E402
import toy_data  # noqa: E402
import train_distill  # noqa: E402
import train_dpo  # noqa: E402
import train_is_reshape  # noqa: E402

Options = dict[str, Any]

#: Old options and the flags that mean the same, for every script and then for each.
FLAGS = {
    "": "model:model_name_or_path held_out:eval_size plain_text lr:learning_rate max_grad_norm "
    "seed epochs:num_train_epochs gradient_checkpointing:activation_checkpointing",
    "sampling": "temperature top_k top_p max_completion_tokens:max_completion_length "
    "reward:reward_funcs",
    "sft": "",
    "reward": "center:center_rewards_coefficient",
    "dpo": "loss:loss_type loss_weights beta beta_w beta_k label_smoothing safety_weight pictures "
    "precompute_reference:precompute_ref_log_probs reward_model:reward_model_name_or_path "
    "safety_model:safety_model_name_or_path",
    "grpo": "group_size:num_generations loss:loss_type epsilon epsilon_high kl_coef:beta "
    "entropy_coef passes:num_iterations",
    "ppo": "reward_model:reward_model_name_or_path kl_coef:beta gamma lam epsilon entropy_coef "
    "value_weight:vf_coef sft_weight sft_data:sft_dataset_name passes:num_iterations",
    "is_reshape": "online gamma min_ess max_weight level transform reward_beta",
    "distill": "teacher:teacher_model_name_or_path temperature "
    "max_completion_tokens:max_completion_length",
}
PATHS = "model", "data", "sft_data", "reward_model", "safety_model", "teacher", "stored"
#: Options that changed a run's results and have no flag now, with their defaults.
GONE = {"grad_noise": 0.0, "skip_bad_rows": False, "image_size": None, "format_weight": 0.2}


def samples(old: Options) -> bool:
    if old["trainer"] == "is_reshape":
        return bool(old["online"] or not old["data"])
    if old["trainer"] == "distill":
        return not (old["store_top_k"] or old["stored"])
    return old["trainer"] in ("grpo", "ppo")


def updates_per_step(old: Options) -> int:
    """An old step was one round of sampling. `Trainer` counts the optimizer's steps."""
    return old.get("passes", 1) * old.get("minibatches", 1) * old.get("replays", 1)


def flags_of(old: Options, processes: int) -> Options:
    script, scale = old["trainer"], updates_per_step(old)
    names = f"{FLAGS['']} {FLAGS[script]} {FLAGS['sampling'] if samples(old) else ''}".split()
    new = {name.split(":")[-1]: old.get(name.split(":")[0]) for name in names}
    source = old["data"] or ""
    hub = re.fullmatch(r"([^:@]+)(?::([^@]+))?(?:@(.+))?", source)
    if hub and not Path(source).exists():
        source, new["dataset_config"], new["dataset_train_split"] = hub.groups()
    new |= {"dataset_name": source or None, "bf16": old["precision"] == "bf16"}
    new |= {"max_steps": old["steps"] * scale if old["steps"] else -1}
    new["save_steps"] = old["save_every"] * scale
    if old["eval_every"]:
        new |= {"eval_strategy": "steps", "eval_steps": old["eval_every"] * scale}
    if old["lora"]:
        new |= {"use_peft": True, "lora_r": old["lora"], "lora_alpha": 2 * old["lora"]}
    if not samples(old):
        new["max_length"] = old["max_prompt_tokens"] + old["max_completion_tokens"]

    rows = old["batch_size"] * (old.get("group_size", 1) if samples(old) else 1)
    if script == "grpo":
        new["use_bias_correction_kl"] = False
        new["scale_rewards"] = "none" if old["loss"] == "dr_grpo" else None
        if hasattr(config_of(old["model"]), "output_router_logits"):
            new["router_aux_loss_coef"] = old.get("balance_weight", 0.01)
    elif script == "is_reshape" and samples(old):
        new |= {"num_generations": old["group_size"], "num_iterations": old["replays"]}
        new["replay_size"] = old["buffer_size"] * old["group_size"]
    elif script == "is_reshape":  # A batch held prompts, and now holds completions.
        prompts = [tuple(row["prompt_ids"]) for row in replies(new)]
        rows = round(rows * len(prompts) / len(set(prompts)))
    elif script == "distill":
        kind = old["kind"] or ("reverse_kl" if samples(old) else "forward_kl")
        new["beta"] = {"forward_kl": 0.0, "reverse_kl": 1.0}.get(kind, old["jsd_weight"])
        if not samples(old):
            new |= {name: old[name] for name in ("store_top_k", "stored", "tail", "sft_weight")}

    rows = math.ceil(rows / processes)
    updates = math.gcd(rows, old.get("minibatches", 1))
    most = max(1, old["micro_batch_size"] // (2 if script in ("dpo", "reward") else 1))
    size = max(n for n in range(1, most + 1) if rows // updates % n == 0)
    new["per_device_train_batch_size"] = size
    new["gradient_accumulation_steps"] = rows // updates // size
    if script in ("grpo", "ppo"):
        new["steps_per_generation"] = rows // size
    return {name: value for name, value in new.items() if value is not None}


def config_of(name: str) -> Any:
    if transformers.utils.find_adapter_config_file(name):
        name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    return transformers.AutoConfig.from_pretrained(name).get_text_config()


def own_flags(kind: Any, flags: Options) -> Any:
    return kind(**{name: x for name, x in flags.items() if name in kind.__dataclass_fields__})


def replies(flags: Options) -> list[data.Row]:
    """The rows of a run that does not sample, with today's tokens."""
    given = own_flags(train_distill.TopKFlags, {**flags, "eval_size": 0})
    generated, key = toy_data.sums(given.ROWS), partial(train_distill.add_key, given)
    with contextlib.redirect_stdout(None):
        return list(data.read(given, None, data.REPLY, generated, key)["train_dataset"])


def read_state(folder: Path, checkpoint: Options) -> tuple[Options, Options]:
    """The weights by name, and the optimizer's state: by name if sharded, and else by number."""
    state = folder / f"state-{checkpoint['step']}"
    if "weights" in checkpoint:  # format 1
        weights, optimizer = checkpoint["weights"], checkpoint["optimizer"]
    elif (state / "optimizer_0").is_dir():
        with tempfile.NamedTemporaryFile() as whole:
            dcp_to_torch_save(state / "pytorch_model_fsdp_0", whole.name)
            weights = torch.load(whole.name)["model"]
            dcp_to_torch_save(state / "optimizer_0", whole.name)
            optimizer = torch.load(whole.name)["optimizer"]
    else:
        optimizer = torch.load(state / "optimizer.bin", map_location="cpu")
        file = state / "pytorch_model_fsdp.bin"
        weights = torch.load(file) if file.exists() else load_file(state / "model.safetensors")
    return {name.removeprefix("network."): x for name, x in weights.items()}, optimizer


def write_weights(script: str, flags: Options, weights: Options, folder: Path) -> Any:
    """Save the model as its trainer would, and return it."""
    given = own_flags(toy_data.Flags, {**flags, "lora_target_modules": ["all-linear"]})
    given.lora_task_type = "SEQ_CLS" if script == "reward" else "CAUSAL_LM"
    parts, name = data.load_model(given, reward=script == "reward"), given.model_name_or_path
    processor = data.load_processor(name)
    if script == "reward" and hasattr(parts["model"], "peft_config"):
        # The adapter may be a language model's, with no score. There is no reference to keep, so
        # the run goes on from the one that is saved here.
        lora = peft.PeftConfig.from_pretrained(name)
        lora.task_type, lora.inference_mode = "SEQ_CLS", False
        parts = data.load_model(given, True, lora.base_model_name_or_path) | {"peft_config": lora}
        processor.save_pretrained(folder)
    if hasattr(processor, "image_processor"):
        train_dpo.freeze_vision(**parts)
    model = parts["model"]
    if parts.get("peft_config"):
        model = peft.get_peft_model(model, parts["peft_config"])
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(weights[key])
    model.save_pretrained(folder)
    if script == "ppo":
        head = {name: weights[f"value_head.{name}"] for name in ("weight", "bias")}
        save_file(head, folder / "value_head.safetensors")
        model.value_head = torch.nn.Linear(head["weight"].shape[1], 1)
        model.value_head.load_state_dict(head)
    return model


def write_optimizer(model: Any, old: Options, lr: float, step: int, folder: Path) -> None:
    """`Trainer` has two groups of parameters, for weight decay, where there was one."""
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, learning_rate=lr)
    trainer = transformers.Trainer(model, arguments)
    optimizer = trainer.create_optimizer()
    trained = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
    for number, (name, parameter) in enumerate(trained):
        if state := old["state"].get(name) or old["state"].get(number):
            if state["exp_avg"].shape != parameter.shape:
                raise ValueError(f"the optimizer's state does not fit {name}")
            optimizer.state[parameter] = state
    sharded = any(isinstance(key, str) for key in old["state"])
    schedule = trainer.create_scheduler(step + 1).state_dict() | {"last_epoch": step}
    for group in optimizer.param_groups:
        group["lr"] = old["param_groups"][0]["lr"]
    if sharded:  # FSDP's files go by the parameters' names.
        options = StateDictOptions(ignore_frozen_params=hasattr(model, "peft_config"))
        weights, state = get_state_dict(model, optimizer, options=options)
        torch.save(weights, folder / "pytorch_model_fsdp.bin")
        torch.save(state, folder / "optimizer.bin")
    else:
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(schedule | {"_last_lr": [group["lr"]] * 2}, folder / "scheduler.pt")


def write_replay(flags: Options, kept: list[Options], folder: Path) -> None:
    given, buffers = own_flags(train_is_reshape.Flags, flags), []
    for process in kept:
        rows = []
        for group in process["groups"]:
            weights = train_is_reshape.phi(given, torch.tensor([row["score"] for row in group]))
            rows += [row | {"weight": x} for row, x in zip(group, weights, strict=True)]
        buffers.append(rows)
    torch.save(buffers, folder / "replay.pt")


def state_of(history: list[Options], scale: int) -> Any:
    rows = [
        {re.sub("^lr$", "learning_rate", x.replace("held_out/", "eval_")): row[x] for x in row}
        | {"step": row["step"] * scale}
        for row in history
    ]
    state = transformers.TrainerState(global_step=rows[-1]["step"], log_history=rows)
    state.stateful_callbacks = {"TrainerControl": transformers.TrainerControl().state()}
    return state


def carry_scores(flags: Options, work: Path, new: Path) -> None:
    """What a model computed up front holds only for the tokens that it read."""
    if (pairs := work / "pairs.jsonl").exists():
        # TRL's tokens differ at a reply's end, so the reference's sums are computed again.
        old = list(map(json.loads, pairs.read_bytes().splitlines()))
        rows = ({name: x for name, x in row.items() if not name.startswith("ref_")} for row in old)
        pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if any("images" in row for row in old):  # TRL computes no reference up front for images.
            flags["precompute_ref_log_probs"] = False
        for name in [x for x in flags if re.match("dataset_|(reward|safety)_model", x)]:
            del flags[name]
        flags["dataset_name"] = new / "pairs.jsonl"
    if (top_k := work / "top_k.pt").exists():
        known = set(torch.load(top_k, mmap=True)["keys"])
        if any(row["key"] not in known for row in replies(flags)):
            print("top_k.pt was made for other tokens, so the teacher will score the data again.")
            top_k.rename(work / "top_k.old.pt")


def upgrade(folder: Path, new: Path, work: Path, moved: Options) -> list[str] | None:
    """Fill `work`, which is to become `new`. Return the command, unless the run has finished."""
    old = json.loads((folder / "options.json").read_text(encoding="utf-8")) | moved
    if old.get("format", 1) > 2:
        raise ValueError(f"its format is {old['format']}, and this script knows 1 and 2")
    old |= {x: str(Path(old[x]).resolve()) for x in PATHS if old.get(x) and Path(old[x]).exists()}
    replaced = re.compile(r"checkpoint\.(pt|partial)|state-\d+|options\.json|metrics\.jsonl")
    names = [name for name in os.listdir(folder) if replaced.fullmatch(name)]
    shutil.copytree(folder, work, ignore=lambda at, _: names if Path(at) == folder else [])
    script, scale = old["trainer"], updates_per_step(old)
    if (folder / "model").exists():
        history = list(map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines()))
        state_of(history, scale).save_to_json(work / "trainer_state.json")
        return None

    saved = (folder / "checkpoint.pt").exists() and torch.load(folder / "checkpoint.pt", "cpu")
    processes = saved["setup"]["number of processes"] if saved else 1
    flags = flags_of(old, processes)
    carry_scores(flags, work, new)
    if saved:
        step = saved["step"] * scale
        checkpoint = work / f"checkpoint-{step}"
        weights, optimizer = read_state(folder, saved)
        model = write_weights(script, flags, weights, checkpoint)
        write_optimizer(model, optimizer, old["lr"], step, checkpoint)
        if script == "is_reshape" and samples(old):
            write_replay(flags, saved["kept"], checkpoint)
        state = state_of(saved["history"], scale)
        state.train_batch_size, state.logging_steps = flags["per_device_train_batch_size"], 4
        state.save_steps, state.eval_steps = flags["save_steps"], flags.get("eval_steps", 500)
        state.save_to_json(checkpoint / "trainer_state.json")
        if script == "reward" and (checkpoint / "tokenizer_config.json").exists():
            flags["model_name_or_path"] = new / checkpoint.name
        flags["fsdp"] = (checkpoint / "optimizer.bin").exists()
        flags["resume_from_checkpoint"] = new / checkpoint.name
    else:
        print(f"{folder} has no checkpoint, so it starts again from step 0.")
        flags["output_dir"] = new / "again"
    for name in (name for name, default in GONE.items() if old.get(name, default) != default):
        print(f"--{name.replace('_', '-')} {old[name]} is not carried over; see CHANGELOG.md.")

    command = ["python"] if processes == 1 else ["torchrun", f"--nproc-per-node={processes}"]
    command.append(str(EXAMPLES / f"train_{script}.py"))
    for name, value in flags.items():
        if value is True and name != "bf16":
            command.append(f"--{name}")
        elif value is not False or name in ("bf16", "use_bias_correction_kl"):
            command += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return command


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    for name in PATHS:
        parser.add_argument(f"--{name.replace('_', '-')}", help="its path, if it has moved")
    args = parser.parse_args(argv)
    old, new = args.old.resolve(), args.new.resolve()
    if new.exists() or old in new.parents:
        sys.exit(f"{args.new} is in use. Name a new folder, outside {args.old}.")
    moved = {name: getattr(args, name) for name in PATHS if getattr(args, name)}
    new.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=new.parent) as scratch:
        try:
            command = upgrade(old, new, Path(scratch, "run"), moved)
        except (Exception, CheckpointException) as error:
            advice = "If the run's model or data has moved, see --help."
            sys.exit(f"Cannot upgrade {args.old}: {error!r:.400}\n{advice}")
        Path(scratch, "run").rename(new)
    if command:
        print(f"To resume the run:\n{shlex.join(command)}")
    else:
        print(f"The run has finished. To train on, pass --model_name_or_path {new / 'model'}")


if __name__ == "__main__":
    main(sys.argv[1:])
