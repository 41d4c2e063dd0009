"""What lets a script run with no arguments: its defaults, its data, their rewards and a plot."""

import itertools
import pkgutil
import random
import sys
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import accelerate
import math_verify
import regex
import torch
import transformers
import trl
from matplotlib.figure import Figure
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import data
from data import Row

REPLIES = {"{a} + {b} = {right}": 4.0, "The sum of {a} and {b} is {right}.": 3.5}
REPLIES |= {"Well, I guess that it might be {right}.": 2.5, "{a} + {b} = {wrong}": 1.0}
REPLIES |= {"The sum of {a} and {b} is {wrong}.": 1.0, "I would rather not do sums today.": 0.0}
UNUSED = "model_revision model_init_kwargs chat_template_path dataset_text_field"  # TRL flags
UNUSED += " top_entropy_quantile off_policy_mask_threshold use_adaptive_entropy "


def sums(count: int | None = None) -> list[Row]:
    """Additions with an answer and a scored pair of replies. No two have the same two numbers."""
    rng, rows = random.Random(0), []
    matches = [(a, b) for a in REPLIES for b in REPLIES if REPLIES[a] > max(1, REPLIES[b])]
    for both in rng.sample(list(itertools.combinations(range(10, 100), 2)), 1024):
        a, b = rng.sample(both, 2)
        values = {"a": a, "b": b, "right": a + b, "wrong": a + b + rng.choice((-10, -1, 1, 10))}
        rows.append({"prompt": f"What is {a} + {b}?", "answer": a + b})
        for side, reply in zip(("chosen", "rejected"), rng.choice(matches), strict=True):
            rows[-1] |= {side: reply.format(**values), f"score_{side}": REPLIES[reply]}
    return rows[:count]


# A `####` with words after it is a heading, unless it is on the last line.
MARKED = r"(?<!#)####(?!#)([^\n\p{L}]*$|.*\s*\Z)|\\boxed\s*\{((?:[^{}]|\{(?2)\})*)\}"
MARKED += r"|(?s:<answer>(.*?)</answer>)|^A:(.*)"
NUMBER = r"-?\$?[\d,]*\.?\d+(?:/\d+)?"
WORD = r"(?<![\\{\d\p{Latin}])[\p{L}'’]{2,}|\p{Lo}|\b[aAI](?= \w)"
PROSE = rf"{WORD}|<+[^\s<>]+>+|\n- |[\n。，！]|[.:;!?](?!\S)|\*\*"


def is_right(completion: str, answer: str) -> bool:
    """Maths must equal the last marked answer, or else the last expression. Words must end it."""

    def final(text: str) -> str:
        for _ in range(2):  # as in `#### \boxed{7}`
            text = "".join([text, *regex.findall(MARKED, text, regex.M)][-1])
        return regex.sub(r"\\text(?:bf)?\{([^{}]*)\}", r" \1", text).strip().removesuffix(".")

    def expression(text: str) -> str:
        pieces = regex.split(PROSE, regex.sub(r"\\?\$|\\[][()]|[€£¥\"`]", "", text))
        last = next((piece for piece in pieces[::-1] if regex.search(r"[\d\\^+]", piece)), "")
        return last.lstrip(" ,—").rstrip(" ,—-/(" if regex.search(r"[(\[]", last) else " ,—-/)")

    given, wanted = final(completion), final(answer)
    # math-verify would take words, dates and times for products, differences and ratios.
    if regex.fullmatch(rf"[^\d\\^+]+|\d+(?:[-:]\d+)+|[^\\]*(?:{WORD})[^\\]*", wanted):
        return bool(regex.search(rf"(?i)(?<![\w-]|[+*/^] ?){regex.escape(wanted)}\Z", given))
    given = expression(given)
    if regex.fullmatch(NUMBER, wanted):
        given = given.split("=")[-1]
        if regex.search(r"\d\s+\d|[\d)}]\s*(?:[-+*×÷]|\^\{?\d|\\times|\\cdot|\\div)", given):
            return False  # Otherwise repeating "23 + 48" would answer it.
    sides = (math_verify.parse(rf"\boxed{{{x}}}") for x in (expression(wanted), given))
    return math_verify.verify(*sides, float_rounding=12)


class Sampler(trl.GRPOTrainer):
    def _calculate_rewards(self, rows: list[Row], prompts: Any, replies: Any, ids: Any) -> Any:
        if rows[0].get("as_text") and not isinstance(prompts[0], str):  # as the data had them
            prompts, replies = ([x[-1]["content"] for x in part] for part in (prompts, replies))
        each = super()._calculate_rewards(rows, prompts, replies, ids)
        self.rewards = (each * self.reward_weights.to(each.device)).nansum(1)  # of all processes
        return each


def task(flags: Any, config: Any, *functions: Any) -> Row:
    """A sampler's prompts and its rewards: `functions` and the user's, or else the verifier."""

    def verifier(completions: list[Any], completion_ids: list[Any], **given: Any) -> list[float]:
        """1 for the right answer, and 0.2 for stopping after a number."""
        texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
        right = list(map(is_right, texts, given["answer"]))
        given["log_metric"]("accuracy", sum(right) / len(right))
        stops = (len(ids) < config.max_completion_length for ids in completion_ids)
        ends = (bool(regex.search(r"\d\W*\Z", text)) for text in texts)
        return [a + 0.2 * b * c for a, b, c in zip(right, stops, ends, strict=True)]

    def more(row: Row, new: Row) -> None:
        new["as_text"] &= not functions  # A reward model needs the turns.
        if rewards:  # They get every other column.
            return new.update({x: row.pop(x) for x in set(row) - {"image", "images", *new}})
        answer = data.take(row, "answer", "ground_truth", "solution")
        answer = (data.take(row, "reward_model") or {}).get("ground_truth", answer)  # as in verl
        if answer == "" or not isinstance(answer, str | int | float):
            raise ValueError(f"the verifier needs an answer, and it has {answer!r}")
        new["answer"] = str(answer)

    sys.path.append("")  # the working folder
    rewards = [*functions, *map(pkgutil.resolve_name, flags.reward_funcs or [])]
    return data.read(flags, config, (), sums(), more) | {"reward_funcs": rewards or [verifier]}


def reward_model(flags: Any, name: str, device: torch.device) -> Any:
    """A function that scores a prompt and its reply, joined, with the classifier `name`."""
    model = data.load_model(replace(flags, use_peft=False), name=name)["model"].to(device)
    tokenizer = data.load_processor(name)
    if model.can_generate() or model.config.num_labels != 1:
        sys.exit(f"{name} is not a reward model. train_reward.py makes one.")

    @torch.no_grad()
    def score(whole: Any) -> float:
        if isinstance(whole, list) and tokenizer.chat_template:
            ids = tokenizer.apply_chat_template(whole, truncation=True).input_ids
        else:
            text = whole if isinstance(whole, str) else "".join(x["content"] for x in whole)
            ids = tokenizer(text + (tokenizer.eos_token or ""), truncation=True).input_ids
        return model(torch.tensor([ids], device=device)).logits.item()

    return score


@dataclass
class Flags(trl.ModelConfig):
    dataset_name: str | None = None  # a file, a folder or a Hub name; generated data without one
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    eval_size: int = 64  # rows to hold out, and at most a fifth
    plain_text: bool = False  # put no chat template around strings


@dataclass
class RewardFlags(Flags):
    reward_funcs: list[str] | None = None  # each as module.function, in place of the verifier


def parse(own: type, trainers: type, argv: list[str], steps: int, **defaults: Any) -> Any:
    """The script's `own` flags and the trainer's. Only a resumed run may write to a used folder."""
    parser = trl.TrlParser((own, trainers), allow_abbrev=False, usage="%(prog)s [flags]")
    cpu = not torch.accelerator.is_available()
    usual: Row = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "output_dir": ""}
    usual |= {"use_cpu": cpu, "bf16": torch.cpu._is_avx512_bf16_supported() if cpu else None}
    usual |= {"lora_target_modules": ["all-linear"], "lora_dropout": 0.0, "disable_dropout": True}
    usual |= {"num_train_epochs": 1, "warmup_steps": 0.1, "activation_checkpointing": False}
    usual |= {"num_generations_eval": 1, "eval_on_start": True, "logging_steps": 4}
    parser.set_defaults_with_config(remove_unused_columns=False, **usual | defaults)
    if not parser.parse_args_and_config(argv)[0].dataset_name:
        parser.set_defaults_with_config(max_steps=steps, max_completion_length=20)
    flags, config = parser.parse_args_and_config(argv)
    state, resume = accelerate.PartialState(cpu), config.resume_from_checkpoint
    new = f"runs/{Path(parser.prog).stem}-{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = config.output_dir or (Path(resume).parent if resume else new)
    config.output_dir = str(folder := Path(accelerate.utils.broadcast_object_list([folder])[0]))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        last = folder.is_dir() and transformers.trainer_utils.get_last_checkpoint(folder)
        if not (last and resume and Path(last).resolve() == Path(resume).resolve()):
            sys.exit(f"{folder} is in use. Name a new --output_dir, or resume its last checkpoint.")
    unused = UNUSED + defaults.get("unused", "")
    unused += " save_total_limit" * any(folder.glob("checkpoint-*[!0-9]*"))  # It would delete them.
    given = vars(flags) | vars(config)
    if wrong := [x for x in unused.split() if given.get(x) != parser.get_default(x)]:
        sys.exit(f"--{wrong[0]} cannot be used in this run.")
    state.wait_for_everyone()
    transformers.set_seed(config.seed)
    return flags, config


def collate(rows: list[Row], device: Any) -> Row:
    pairs = ((row["prompt_ids"], row["completion_ids"]) for row in rows)
    rows = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in pairs]
    return accelerate.utils.send_to_device(DataCollatorForLanguageModeling(0)(rows), device)


def log(trainer: Any, metrics: Row) -> None:
    """TRL reports the mean of each over the micro-batches since its last line."""
    means = trainer.accelerator.reduce(torch.stack([x.float() for x in metrics.values()]), "mean")
    for name, mean in zip(metrics, means.tolist(), strict=True):
        trainer._metrics["train" if trainer.model.training else "eval"][name].append(mean)


def train(trainer: Any, *shown: str) -> None:
    """Train and save, and compare the metrics `shown` on the held-out rows before and after."""
    config, resume = trainer.args, trainer.args.resume_from_checkpoint
    config.eval_on_start &= bool(trainer.eval_dataset and not resume)
    if not resume:
        trainer.save_state()  # From here on, another run finds the folder in use.
    if getattr(config, "disable_dropout", True):  # TRL leaves attention_dropout on.
        for name, module in trainer.model.named_modules():
            rates = [x for x in vars(module) if "lora" not in name and ("drop" in x or x == "p")]
            vars(module).update({x: 0.0 for x in rates if isinstance(vars(module)[x], float)})
    trainer.train(resume)
    if trainer.eval_dataset:
        trainer.evaluate()
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        plot(trainer.state.log_history, shown, config.output_dir)


def plot(history: list[Row], shown: tuple[str, ...], folder: str) -> None:
    figure = Figure(figsize=(4 * len(shown), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for key, style in (name, "-"), (f"eval_{name}", "o"):
            points = {row["step"]: row[key] for row in history if row.get(key) is not None}
            axes.plot(points.keys(), points.values(), style, label=key)
        axes.legend(title="by step")
        if points:
            print(f"Held-out {name}:", " -> ".join(f"{x:.3f}" for x in points.values()))
    figure.savefig(Path(folder, "curves.png"))
    print(f"Saved the model, trainer_state.json and curves.png in {folder}")
