"""The policy, its frozen reference and the reward model."""

import copy
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fastalign as fa
from fastalign.integrations import hf

from .samples import Sample
from .tokens import IGNORE, Batch, Encoder


class Model(nn.Module):
    """A Transformers model that takes samples.

    Trained weights are float32, since bf16 would round small updates away; the matmuls run in
    `--precision`. Dropout stays off, or a policy would differ from its own reference.
    """

    def __init__(self, args: Namespace, encoder: Encoder, network: Any) -> None:
        super().__init__()
        self.args, self.encoder, self.network = args, encoder, network
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def autocast(self) -> torch.autocast:
        enabled = self.args.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def collate(self, samples: list[Sample]) -> Batch:
        # Transformers checkpoints a layer only in training mode. Its children keep their mode.
        for module in self.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = torch.is_grad_enabled()
        return self.encoder.collate(samples, self.args.packed, self.device)

    @torch.no_grad()
    def in_pieces(self, read: Callable[[list[Sample]], Tensor], samples: list[Sample]) -> Tensor:
        """`read(samples)`, a micro-batch at a time and without gradients."""
        order = sorted(range(len(samples)), key=lambda i: samples[i].length)
        rows: dict[int, Tensor] = {}
        for start in range(0, len(order), self.args.micro_batch_size):
            index = order[start : start + self.args.micro_batch_size]
            rows.update(zip(index, read([samples[i] for i in index]), strict=True))
        ordered = [rows[i] for i in range(len(samples))]
        return pad_sequence(ordered, batch_first=True) if ordered[0].ndim else torch.stack(ordered)

    def save(self, path: Path) -> None:
        """A folder that `from_pretrained` loads, with any adapters merged in."""
        network = self.network
        if self.args.lora:
            network.save_pretrained(path.with_name("adapter"), save_embedding_layers=False)
            network = network.float().merge_and_unload()
        network.save_pretrained(path)
        (self.encoder.processor or self.encoder.tokenizer).save_pretrained(path)


@dataclass(frozen=True)
class Output:
    """Tensors of `[B, C]`, over the completions' tokens alone, padded or packed."""

    stats: fa.TokenStats
    labels: Tensor
    values: Tensor | None
    router_logits: tuple[Tensor, ...] | None
    batch: Batch


class Policy(Model):
    def __init__(self, args: Namespace, encoder: Encoder, *, value_head: bool = False) -> None:
        kind = transformers.AutoModelForCausalLM
        if encoder.processor is not None:
            kind = transformers.AutoModelForImageTextToText
        network = _load(kind, args.model, args, frozen=bool(args.lora))
        super().__init__(args, encoder, _make_trainable(network, args, "CAUSAL_LM"))
        self.has_experts = hasattr(network.config.get_text_config(), "output_router_logits")
        self.value_head = None
        if value_head:
            self.value_head = nn.Linear(network.get_output_embeddings().in_features, 1)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, samples: list[Sample], entropy: bool = False, router: bool = False) -> Output:
        batch = self.collate(samples)
        inputs: dict[str, Any] = dict(batch.inputs)
        if self.has_experts:
            inputs["output_router_logits"] = router
        if samples[0].support is not None:
            kept = [torch.tensor(ids) for sample in samples for ids in sample.support or ()]
            inputs["support"] = batch.spread([pad_sequence(kept, True, -1)], fill=-1)
        with self.autocast():
            scores = hf.token_stats(
                self.network,
                labels=batch.labels,
                outputs=("entropy",) if entropy else (),
                detach_entropy=entropy and not getattr(self.args, "entropy_coef", 0),
                temperature=getattr(self.args, "temperature", 1.0),
                backend=self.args.backend,
                **inputs,
            )
        stats = fa.TokenStats(
            batch.completions(scores.logprobs),
            None if scores.entropy is None else batch.completions(scores.entropy),
        )
        values = None
        if self.value_head is not None:
            # A token's value is that of the state before it. The norm keeps the head's step size
            # the same for every model, whatever the scale of its hidden states.
            hidden = nn.functional.normalize(scores.hidden.float(), dim=-1)
            values = batch.completions(self.value_head(hidden * hidden.shape[-1] ** 0.5), offset=-1)
        labels = batch.completions(batch.labels, fill=IGNORE)
        return Output(stats, labels, values, scores.router_logits, batch)

    def logprobs(self, samples: list[Sample]) -> Tensor:
        """`[B, C]`, without gradients."""
        return self.in_pieces(lambda piece: self(piece).stats.logprobs, samples)

    def reference(self) -> Callable[[list[Sample]], Tensor]:
        """`logprobs` of the model as it is now, before training. With LoRA it takes no memory."""
        if not self.args.lora:
            shared = {id(self.encoder): self.encoder}
            return copy.deepcopy(self, shared).requires_grad_(False).logprobs

        def without_adapters(samples: list[Sample]) -> Tensor:
            with self.network.disable_adapter():
                return self.logprobs(samples)

        return without_adapters

    def save(self, path: Path) -> None:
        super().save(path)
        if self.value_head is not None:
            save_file(self.value_head.state_dict(), path.with_name("value_head.safetensors"))


class RewardModel(Model):
    """A sequence classifier with one output: a new one on `--model`, or the trained `name`."""

    def __init__(self, args: Namespace, encoder: Encoder, name: str | None = None) -> None:
        kind = transformers.AutoModelForSequenceClassification
        if name is None:
            network = _load(kind, args.model, args, frozen=bool(args.lora), num_labels=1)
            network.config.get_text_config().pad_token_id = encoder.tokenizer.pad_token_id
            network = _make_trainable(network, args, "SEQ_CLS")
        else:
            config = transformers.AutoConfig.from_pretrained(name)
            if config.num_labels != 1 or "SequenceClassification" not in str(config.architectures):
                raise SystemExit(f"{name} is not a reward model; train_reward.py makes one")
            args = Namespace(**{**vars(args), "packed": False})
            network = _load(kind, name, args, frozen=False).requires_grad_(False)
            network.config.get_text_config().pad_token_id = encoder.tokenizer.pad_token_id
        super().__init__(args, encoder, network)

    @classmethod
    def load(cls, args: Namespace, name: str, device: torch.device) -> "RewardModel":
        return cls(args, Encoder(args, name, whole=True), name).to(device)

    def forward(self, samples: list[Sample]) -> Tensor:
        """`[B]` rewards."""
        batch = self.collate(samples)
        with self.autocast():
            if self.args.packed:
                return self._packed_rewards(samples, batch).float()
            return self.network(**batch.inputs).logits[:, 0].float()

    def rewards(self, samples: list[Sample]) -> list[float]:
        """Score the samples' texts, which may come from a model with another tokenizer."""
        return self.in_pieces(self, [self.encoder.encode(sample) for sample in samples]).tolist()

    def _packed_rewards(self, samples: list[Sample], batch: Batch) -> Tensor:
        """Transformers scores every token but returns one a row: read them all from its head."""
        if not hasattr(self.network, "score"):
            raise SystemExit("--packed needs a reward model that is built on a causal LM")
        scores = []
        with self.network.score.register_forward_hook(lambda _, __, out: scores.append(out)):
            self.network(**batch.inputs, use_cache=False)
        pad = self.encoder.tokenizer.pad_token_id
        last = [
            max(i for i, token in enumerate(s.prompt_ids + s.completion_ids) if token != pad)
            for s in samples
        ]
        return scores[0].flatten()[batch.starts + batch.starts.new_tensor(last)]


def attention(args: Namespace) -> str | None:
    """flash-attn where it can run. None leaves it to Transformers: SDPA, if the model has it."""
    flash = args.precision == "bf16" and transformers.utils.is_flash_attn_2_available()
    return "flash_attention_2" if flash else None


def _load(kind: Any, name: str, args: Namespace, *, frozen: bool, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    options["dtype"] = torch.bfloat16 if frozen and args.precision == "bf16" else torch.float32
    if implementation := attention(args):
        try:
            return kind.from_pretrained(name, attn_implementation=implementation, **options)
        except ValueError:
            pass  # this family has no flash attention; any other fault shows again below
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load {name}: {error}") from None


def _make_trainable(network: Any, args: Namespace, task: str) -> Any:
    if args.gradient_checkpointing:
        renamed = getattr(network, "activation_checkpointing_enable", None)
        (renamed or network.gradient_checkpointing_enable)({"use_reentrant": False})
    if not args.lora:
        return network
    import peft  # slow to import, and needed only here

    config = peft.LoraConfig(
        task_type=task, r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear"
    )
    network = peft.get_peft_model(network, config)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return network
