"""MM-DPO on tiny random vision-language models."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers
from PIL import Image

from plumbing import pictures
from plumbing.samples import BadRow, Sample

from .conftest import save_tiny_model
from .runs import assert_same_run, curve, main, write_rows
from .test_tokens import bot, encoder_for, user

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


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    families = ("idefics3", "gemma3")
    return {name: save_vision_model(tmp_path_factory.mktemp(name), name) for name in families}


@pytest.fixture
def rows(tmp_path):
    """Pairs with one image, two and none."""
    for i, size in enumerate([(20, 20), (30, 12), (9, 25), (16, 16)]):
        noise = random.Random(i).randbytes(3 * size[0] * size[1])
        Image.frombytes("RGB", size, noise).save(tmp_path / f"{i}.png")
    images = [["0.png"], ["1.png", "2.png"], [], ["3.png"]]
    replies = {"chosen": "yes", "rejected": "no", "score_rejected": 0}
    return [
        {"prompt": "Q" * (i + 1), "images": names, "score_chosen": i, **replies}
        for i, names in enumerate(images)
    ]


@pytest.fixture
def dpo(train, models, rows, tmp_path):
    def run(*arguments, family="idefics3"):
        data = write_rows(tmp_path / "pairs.jsonl", rows)
        return train("dpo", "--model", models[family], "--data", data, "--steps", 2, *arguments)

    return run


def own_logprobs(folder, rows, images, side):
    """Each reply's log-prob by Transformers alone, a row at a time."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    sums = []
    for row in rows:
        seen = [Image.open(images / name) for name in row["images"]]
        text = f"<s>user\n{'<image>' * len(seen)}{row['prompt']}</s>\n<s>assistant\n{row[side]}</s>"
        inputs = processor(text=[text], images=[seen] if seen else None, return_tensors="pt")
        logprobs = model(**inputs).logits[0, :-1].double().log_softmax(-1)
        sums.append(logprobs.gather(1, inputs.input_ids[0, 1:, None])[-len(row[side]) - 1 :].sum())
    return torch.stack(sums).detach()


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_the_loss_is_mm_dpo_on_the_models_own_logprobs(dpo, models, rows, tmp_path, family):
    def own(folder):
        return [own_logprobs(folder, rows, tmp_path, side) for side in ("chosen", "rejected")]

    # Both runs take the same first step, so the first one's model is the second one's at step 2.
    once, twice = (dpo("--steps", steps, family=family) for steps in (1, 2))
    before, after = own(models[family]), own(once / "model")
    beta = 0.1 * (1.5 - 0.5 * torch.exp(-0.5 * torch.arange(4)))
    gap = after[0] - after[1] - before[0] + before[1]
    loss = -torch.nn.functional.logsigmoid(beta * gap).mean().item()
    assert loss < 0.68
    assert curve(twice, "loss") == pytest.approx([math.log(2), loss], rel=1e-4)
    assert curve(twice, "logps/chosen")[0] == pytest.approx(before[0].mean().item(), rel=1e-5)
    likelier = [(chosen > rejected).float().mean() for chosen, rejected in (before, after)]
    assert curve(twice, "logps/accuracies") == likelier


def test_swapping_the_images_changes_the_loss(dpo, rows):
    loss = curve(dpo(), "loss")[1]
    rows[0]["images"], rows[3]["images"] = rows[3]["images"], rows[0]["images"]
    assert abs(curve(dpo(), "loss")[1] - loss) > 1e-3


@pytest.mark.parametrize("lora", [(), ("--lora", 2)])
def test_sharing_and_the_reference_change_nothing(dpo, models, lora):
    plain = dpo("--no-share-prefixes", "--micro-batch-size", 2, *lora)
    shared = dpo("--share-prefixes", "--precompute-reference", *lora)
    assert_same_run(shared, plain)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    before, after = load(models["idefics3"]), load(shared / "model")
    changed = [n for n, w in before.named_parameters() if not w.equal(after.get_parameter(n))]
    assert changed
    assert all("text_model" in name or "lm_head" in name for name in changed)


def test_what_cannot_see_images_says_so(dpo, train, tiny_model, rows, tmp_path):
    with pytest.raises(SystemExit, match="--packed cannot take images"):
        dpo("--packed")
    with pytest.raises(SystemExit, match=r"pairs.jsonl.*1.*not a vision-language model"):
        dpo("--model", tiny_model)
    judge = save_tiny_model(tmp_path / "judge")
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    with pytest.raises(SystemExit, match=r"a reward model .* cannot see"):
        dpo("--reward-model", judge)
    with pytest.raises(SystemExit, match="own chat template"):
        dpo("--plain-text")
    with pytest.raises(SystemExit, match="multiple of 8"):
        dpo("--image-size", 12)
    with pytest.raises(SystemExit, match="--image-size has no effect"):
        train("dpo", "--image-size", 8)
    (tmp_path / "3.png").write_bytes((tmp_path / "3.png").read_bytes()[:200])
    with pytest.raises(SystemExit, match=r"pairs.jsonl\D*4.*3.png"):
        dpo()
    (tmp_path / "1.png").unlink()
    with pytest.raises(SystemExit, match=r"pairs.jsonl\D*2.*1.png"):
        dpo()


def test_cutting_keeps_the_images(models, rows, tmp_path):
    encoder = encoder_for(models["idefics3"], max_prompt_tokens=45, image_size=8)
    image = [{"bytes": None, "path": str(tmp_path / "0.png")}]
    parts = [{"type": "text", "text": "a" * 50}, {"type": "image"}, {"type": "text", "text": "bbb"}]
    turns = [user(parts), bot("c"), user("gone"), bot("gone"), user("d")]
    sample = encoder.encode(Sample(turns, "e", images=image))
    start, _, end = encoder.tokenizer.decode(sample.prompt_ids).partition("<image>")
    assert start.startswith("<s>user\n<fake_token_around_image>")
    assert end.endswith("b</s>\n<s>assistant\nc</s>\n<s>user\nd</s>\n<s>assistant\n")
    assert encoder.collate([sample], False, "cpu").inputs["pixel_values"].shape == (1, 1, 3, 8, 8)
    with pytest.raises(BadRow, match="from text alone"):
        encoder.encode_prompt(sample)
    with pytest.raises(BadRow, match="where there is no image"):
        encoder.encode(Sample("Q", "an <image>", images=image))


def test_the_picture_alone_tells_the_winner():
    rows = list(pictures.rows())
    assert len({row["prompt"] for row in rows}) == 1
    seen = Counter((row["chosen"], row["rejected"], row["score_rejected"]) for row in rows)
    assert all(seen[b, a, score] == count for (a, b, score), count in seen.items())
    assert len({row["images"][0]["bytes"] for row in rows}) == len(rows)


def test_the_pictures_flag(models, tmp_path, monkeypatch):
    monkeypatch.setattr("plumbing.run.Run.plot", lambda self: None)
    monkeypatch.setattr(pictures, "ROUNDS", 2)
    options = ["--pictures", "--model", models["idefics3"], "--image-size", 16, "--steps", 1]
    main("dpo", *options, "--output", tmp_path)
    assert len(curve(tmp_path, "held_out/logps/accuracies")) == 2
    assert 0.1 < curve(tmp_path, "beta/min")[0] < curve(tmp_path, "beta/max")[0]
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "model").image_processor
    assert (saved.do_image_splitting, saved.size.longest_edge) == (False, 16)
