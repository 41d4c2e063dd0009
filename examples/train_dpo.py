"""DPO on TRL's DPOTrainer, with dynamic β: the larger a pair's margin, the more it is trusted.

python examples/train_dpo.py                              # generated, scored pairs
python examples/train_dpo.py --dataset_name pairs.jsonl   # prompt, chosen, rejected[, scores]
python examples/train_dpo.py --pictures                   # MM-DPO: SmolVLM on drawn pictures
"""

import contextlib
import io
import random
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from PIL import Image, ImageDraw
from torch import Tensor
from trl.trainer.utils import use_adapter

import data
import fastalign as fa
import toy_data
from fastalign.integrations import hf

REFERENCE_FREE: dict[str, Any] = {"simpo": fa.simpo_loss, "cpo": fa.cpo_loss, "orpo": fa.orpo_loss}
DPO_OPTIONS = ["loss_type", "loss_weights", "ld_alpha", "use_weighting", "discopop_tau"]
DPO_OPTIONS += ["f_divergence_type", "f_alpha_divergence_coef"]
PICTURES = {"model_name_or_path": "HuggingFaceTB/SmolVLM-256M-Instruct", "beta": 0.5}
PICTURES |= {"learning_rate": 4e-5, "eval_size": 36, "steps": 24}
BOXES = "Fire.", "Sun.", "Grass.", "Water."
COLOURS = (210, 40, 40), (230, 200, 40), (40, 160, 60), (40, 80, 210)


@dataclass
class Flags(toy_data.Flags):
    beta_w: float = 0.5  # β rises to (1 + w) β with the margin; 0 keeps it constant
    beta_k: float = 0.5  # how fast it rises
    safety_weight: float = 0.0  # of a second loss, whose β follows the safety margin
    reward_model_name_or_path: str | None = None  # its scores replace the data's
    safety_model_name_or_path: str | None = None
    pictures: bool = False


class Trainer(trl.DPOTrainer):
    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Tensor:
        args, flags = self.args, self.flags
        margins = torch.tensor(inputs.pop("margins"), device=args.device)
        stored = [inputs.pop(f"ref_{side}_logps", None) for side in data.PAIR]
        labels = (batch := labelled(inputs))["labels"]
        if not (loss_of := REFERENCE_FREE.get(" ".join(args.loss_type))):
            frozen = None if args.precompute_ref_log_probs else self.ref_model or self.model
            reference = self.reference(frozen, batch) if frozen else torch.cat(stored)
            options = {name: getattr(args, name) for name in DPO_OPTIONS}
            loss_of = partial(fa.dpo_loss, reference=reference, **options)
        experts: data.Row = {"output_router_logits": True} if self.aux_loss_enabled else {}
        outputs = ["log_sum_sq_probs"] if args.use_weighting else []
        stats = hf.token_stats(model, **batch, **experts, outputs=outputs)

        def loss_at(margin: Tensor) -> fa.LossOutput:
            dynamic = flags.beta_w and fa.DynamicBeta(margin, args.beta, flags.beta_w, flags.beta_k)
            smoothing = {"label_smoothing": args.label_smoothing} if args.label_smoothing else {}
            return loss_of(policy=stats, labels=labels, beta=dynamic or args.beta, **smoothing)

        loss, metrics = loss_at(margins[:, 0])
        if weight := flags.safety_weight:  # two losses, from one pass over the vocabulary
            loss = (loss + weight * loss_at(margins[:, 1]).loss) / (1 + weight)
        chosen, rejected = stats.logprobs.sum(1).chunk(2)
        toy_data.log(self, {**metrics, "logps/accuracies": (chosen > rejected).float().mean()})
        return loss + self.router_aux_loss_coef * stats.aux_loss if experts else loss

    @torch.no_grad()
    def reference(self, model: Any, batch: data.Row) -> Tensor:
        """With LoRA the reference is the same model, with its adapter as it was at the start."""
        adapters = getattr(inner := self.accelerator.unwrap_model(model), "peft_config", None)
        switch = use_adapter(inner, "ref" if "ref" in adapters else None) if adapters else None
        with switch or contextlib.nullcontext(), self.accelerator.autocast():
            return hf.token_logprobs(model, **batch)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> tuple[Tensor, ...]:
        return self.reference(model, labelled(inputs)).sum(1).chunk(2)

    def _precompute_ref_logps(self, rows: Any, *given: Any) -> Any:  # in a file that ranks share
        rows._get_cache_file_path = f"{self.args.output_dir}/reference-{{}}.arrow".format
        return super()._precompute_ref_logps(rows, *given)


def labelled(inputs: Any) -> data.Row:
    labels = inputs["input_ids"].masked_fill(inputs.pop("completion_mask") == 0, -100)
    return {**inputs, "labels": labels}


def add_margins(flags: Flags, scorers: list[Any], row: data.Row, new: data.Row) -> None:
    """A pair's margin and its safety margin. One without scores has 0, and so the base β."""
    new["margins"] = [float(data.take(row, "margin") or 0), 0.0]
    for i, kinds in enumerate([["score", "rating"], ["safety"]][: 1 + bool(flags.safety_weight)]):
        names = ([n for x in kinds for n in (f"{x}_{side}", f"{side}_{x}")] for side in data.PAIR)
        scores = [data.take(row, *spellings) for spellings in names]
        if scorers[i]:
            scores = [scorers[i](new["prompt"] + new[side]) for side in data.PAIR]
        if None not in scores:
            new["margins"][i] = float(scores[0]) - float(scores[1])
        elif i or scores != [None, None]:
            raise ValueError(f"it lacks {kinds[0]}_chosen or {kinds[0]}_rejected")
    if not torch.tensor(new["margins"]).isfinite().all():
        raise ValueError("its scores are not finite")
    if {"image", "images"} & set(row) and not any(scorers):
        add_images(Path(flags.dataset_name or ""), data.take(row, "images", "image") or [], new)


def add_images(source: Path, given: Any, new: data.Row) -> None:
    """They stand where `<image>` marks them, or else open the first user turn."""
    new["images"] = []
    for image in given if isinstance(given, list) else [given]:
        if isinstance(image, str):
            image = {"path": str((source if source.is_dir() else source.parent) / image)}
        new["images"].append({"bytes": None, "path": None} | image)
        datasets.Image().decode_example(new["images"][-1])
    if not any("<image>" in turn["content"] for turn in new["prompt"]):
        user = next(turn for turn in new["prompt"] if turn["role"] == "user")
        user["content"] = "<image>" * len(new["images"]) + user["content"]
    for turn in new["prompt"]:
        parts = [{"type": "text", "text": x} for x in re.split("(<image>)", turn["content"]) if x]
        turn["content"] = [{"type": "image"} if x["text"] == "<image>" else x for x in parts]
    trl.prepare_multimodal_messages(new["prompt"], new["images"])  # It counts the marks.


def freeze_vision(model: Any, peft_config: Any = None) -> None:
    """Only the language model trains."""
    text = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    others = {name: x for name, x in model.named_modules() if x not in text}
    for parameter in (p for x in others.values() for p in x.parameters(recurse=False)):
        parameter.requires_grad_(False)
    if peft_config:
        peft_config.exclude_modules = set(others)


def pictures(rounds: int) -> list[data.Row]:
    """Shapes that go in a box by their colour. A wrong box scores less the farther off it is."""
    rng, rows = random.Random(0), []
    for right in [0, 1, 2, 3] * rounds:
        image, file = Image.new("RGB", (512, 512), (rng.randint(200, 255),) * 3), io.BytesIO()
        circle = rng.randint(170, 340), rng.randint(170, 340), rng.randint(85, 170)
        shade = tuple(channel + rng.randint(-25, 25) for channel in COLOURS[right])
        ImageDraw.Draw(image).regular_polygon(circle, rng.randint(3, 8), rng.randrange(360), shade)
        image.save(file, "PNG")
        row = {"prompt": "Which box does it go in?", "image": {"bytes": file.getvalue()}}
        wrong = [{"rejected": BOXES[i], "margin": abs(right - i)} for i in range(4) if i != right]
        rows += [{**row, "chosen": BOXES[right], **rest} for rest in wrong]
    return rows


def main(argv: list[str]) -> None:
    defaults = PICTURES if "--pictures" in argv else {"learning_rate": 1e-5, "steps": 36}
    flags, config = toy_data.parse(Flags, trl.DPOConfig, argv, **defaults)
    if {"aot", "aot_unpaired"} & set(config.loss_type) or config.loss_type == ["sft"]:
        flags.beta_w = 0.0  # These leave no pair to own a β.
    names = flags.reward_model_name_or_path, flags.safety_model_name_or_path
    if (any(names) and not flags.beta_w) or (names[1] and not flags.safety_weight):
        sys.exit("A reward model needs a dynamic β, and a safety model needs --safety_weight.")
    scorers = [name and toy_data.reward_model(flags, name, config.device) for name in names]
    toy = pictures(20) if flags.pictures else toy_data.sums()
    sets = data.read(flags, config, data.PAIR, toy, partial(add_margins, flags, scorers))
    del scorers
    models, processor = data.load_model(flags), sets["processing_class"]
    if hasattr(processor, "image_processor"):
        freeze_vision(**models)
    if "images" in sets["train_dataset"].features:
        config.max_length = None  # A cut could divide an image's tokens.
        for name in filter(sets.get, ("train_dataset", "eval_dataset")):
            sets[name] = sets[name].cast_column("images", datasets.List(datasets.Image()))
    if flags.pictures:  # one tile for each, in place of 17
        processor.image_processor.do_image_splitting = False
    trainer = Trainer(args=config, **sets, **models)
    trainer.flags, collate = flags, trainer.data_collator
    trainer.data_collator = lambda rows: {**collate(rows), "margins": [x["margins"] for x in rows]}
    if config.loss_type[0] in REFERENCE_FREE:
        trainer.ref_model = None
    toy_data.train(trainer, "loss", "logps/accuracies", "rewards/margins")


if __name__ == "__main__":
    main(sys.argv[1:])
