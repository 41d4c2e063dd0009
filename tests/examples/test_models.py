"""Adapters, reward models, teachers and vision-language models as the scripts load them."""

import peft
import pytest
import torch
import transformers
from PIL import Image

import data
import toy_data
import train_dpo

from .conftest import save_tiny_model
from .runs import PAIRS, SAMPLING, assert_same_steps, curve, write_rows

IDS = torch.arange(3, 40)[None]
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens", "q_proj", "added tokens"])
def test_an_adapter_is_merged_to_what_it_scores(tiny_model, tmp_path, layer):
    model, tokenizer = load(tiny_model), transformers.AutoTokenizer.from_pretrained(tiny_model)
    if layer == "added tokens":
        model.resize_token_embeddings(len(tokenizer) + tokenizer.add_tokens(["<a>", "<b>"]))
        tokenizer.save_pretrained(tmp_path)
    names = [layer.replace("added tokens", "q_proj")]
    adapter = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=names, init_lora_weights=False)
    )
    adapter.eval().save_pretrained(tmp_path)
    merged = data.load_model(toy_data.Flags(str(tmp_path)))["model"]
    torch.testing.assert_close(merged(IDS).logits, adapter(IDS).logits, atol=1e-4, rtol=0)
    assert merged.config.tie_word_embeddings == (names == ["q_proj"])


@pytest.mark.parametrize("lora", ["", "--use_peft"])
def test_an_adapter_is_its_own_reference(train, lora):
    folder = train(f"dpo {lora} --model_name_or_path", train("sft --use_peft --learning_rate 0.1"))
    first, *_, last = curve(folder, "loss")
    assert first == pytest.approx(0.693147, abs=1e-5)
    assert last < 0.69


@pytest.mark.parametrize("lora", ["", "--use_peft"])
def test_a_reward_model_sets_the_margins_and_ppo_s_rewards(train, tmp_path, lora):
    judge = train(f"reward {lora} --model_name_or_path", train("sft"))
    auto = (
        peft.AutoPeftModelForSequenceClassification
        if lora
        else transformers.AutoModelForSequenceClassification
    )
    model, tokenizer = auto.from_pretrained(judge, num_labels=1), data.load_processor(str(judge))

    def score(row, side):
        turns = data.turns(row["prompt"], "user") + data.turns(row[side], "assistant")
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()

    rows = [row | {f"Score {side}": score(row, side) for side in data.PAIR} for row in PAIRS]
    scored = train("dpo --beta_k 9 --dataset_name", write_rows(tmp_path / "scored.jsonl", rows))
    assert_same_steps(train(f"dpo --beta_k 9 --reward_model_name_or_path {judge}"), scored)
    rated = train(f"ppo --max_completion_length 4 --reward_model_name_or_path {judge}")
    assert len(set(curve(rated, "reward"))) == 2


def test_what_is_no_reward_model_is_refused(train, tiny_model):
    with pytest.raises(SystemExit, match="not a reward model"):
        train(f"ppo {SAMPLING} --reward_model_name_or_path {tiny_model}")


def test_a_teacher_may_differ_by_padding_rows_but_not_by_tokens(train, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", seed=1, vocab_size=160)
    train(f"distill --store_top_k 8 --teacher_model_name_or_path {teacher}")
    (model := load(teacher)).lm_head.weight.data[99:] = 0
    model.save_pretrained(teacher)
    command = f"distill --max_completion_length 4 --teacher_model_name_or_path {teacher}"
    assert min(curve(train(command), "grad_norm")) > 0
    tokenizer = data.load_processor(
        student := save_tiny_model(tmp_path / "student", vocab_size=100)
    )
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(student)
    with pytest.raises(SystemExit, match=r"tokens that the teacher .* lacks"):
        train(command, "--model_name_or_path", student)


TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{{ '</s>\n' }}{% endfor %}"
    "{{ '<s>assistant\n' if add_generation_prompt }}"
)


def save_vision_model(path, family):
    """Idefics 3 is SmolVLM's family. Gemma 3 is also a causal LM, and has per-token inputs."""
    save_tiny_model(path)
    marks = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "</image>"}
    marks = marks if family == "gemma3" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        path, pad_token="<unk>", extra_special_tokens=marks
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.2}
    text = {**sizes, "vocab_size": 110, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 2}
    options = {"vision_config": {**sizes, "image_size": 16, "patch_size": 4}, "text_config": text}
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(pixels, tokenizer, TEMPLATE, image_seq_length=4)
        options |= {"mm_tokens_per_image": 4, "image_token_index": tokenizer.image_token_id}
    else:
        edges = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        pixels = transformers.Idefics3ImageProcessorPil(**edges)
        processor = transformers.Idefics3Processor(pixels, tokenizer, 4, TEMPLATE)
        options |= {"scale_factor": 2, "image_token_id": processor.image_token_id}
    processor.save_pretrained(path)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "projection" in name or "connector" in name:
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(path)
    return str(path)


@pytest.mark.parametrize(("family", "lora"), [("idefics3", ""), ("gemma3", "--use_peft")])
def test_pairs_with_images(train, tmp_path, monkeypatch, family, lora):
    model = save_vision_model(tmp_path / family, family)
    for name in ("red", "blue"):
        Image.new("RGB", (20, 12), name).save(tmp_path / f"{name}.png")
    asked = {"007": ["red.png"], "<image> or <image>?": ["red.png", "blue.png"], "Q": ["blue.png"]}
    rows = [PAIRS[0] | {"prompt": prompt, "images": images} for prompt, images in asked.items()]
    path = write_rows(tmp_path / "images.jsonl", rows)
    command = f"dpo {lora} --beta_w 0 --model_name_or_path {model} --dataset_name {path}"
    ours = train(command)
    if not lora:
        before, after = map(transformers.AutoModelForImageTextToText.from_pretrained, (model, ours))
        for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
            assert torch.equal(old, new) == ("vision" in name or "connector" in name), name
    monkeypatch.delattr(train_dpo.Trainer, "compute_loss")
    assert_same_steps(ours, train(command))
    for images, cause in (["none.png"], "none.png"), (["red.png"], "Number of images"):
        write_rows(path, [rows[0], rows[1] | {"images": images}])
        with pytest.raises(SystemExit, match=f"row 2 .*{cause}"):
            train(command)
