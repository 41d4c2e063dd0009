import shutil

import pytest
import torch
import transformers

import train_distill
from plumbing.trainer import Trainer

from .conftest import save_tiny_model
from .runs import PAIRS, assert_same_run, curve, main, write_rows

RECUT = ("--micro-batch-size", 3, "--packed")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another model than the student, with peaked logits."""
    path = save_tiny_model(tmp_path_factory.mktemp("teacher"))
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    model.model.norm.weight.data = 4 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(path)
    return path


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ("", lambda p, q: kl(q, p)),
        ("--kind forward_kl --top-p 0.8 --lora 2 --packed", kl),
        ("--kind jsd", lambda p, q: (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2),
        ("--store-top-k 5", kl),
        ("--store-top-k 5 --kind reverse_kl --tail renormalize --packed", lambda p, q: kl(q, p)),
    ],
)
def test_the_loss_is_the_divergence(train, tiny_model, teacher, monkeypatch, options, formula):
    seen, update = [], Trainer.update

    def record(self, objective, samples, *arguments):
        seen.extend(samples)
        update(self, objective, samples, *arguments)

    monkeypatch.setattr(Trainer, "update", record)
    common = ("--steps", 1, "--temperature", 1.5, "--micro-batch-size", 3, "--held-out", 0)
    run = train("distill", "--teacher", teacher, *common, *options.split())
    load, expected = transformers.AutoModelForCausalLM.from_pretrained, []
    models = [load(name).double().requires_grad_(False) for name in (teacher, tiny_model)]
    for sample in seen:
        ids = torch.tensor([sample.prompt_ids + sample.completion_ids[:-1]])
        logits = (model(ids).logits[0, -len(sample.completion_ids) :] for model in models)
        p, q = sides = [(z / 1.5).softmax(-1) for z in logits]
        if "--store-top-k" in options:
            top = [side.gather(1, p.topk(5).indices) for side in sides]
            if "renormalize" in options:
                p, q = (x / x.sum(1, keepdim=True) for x in top)
            else:
                p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in top)
        expected += formula(p, q).tolist()
    for name in ("loss", "divergence"):
        assert curve(run, name) == pytest.approx([sum(expected) / len(expected)], abs=1e-4)


@pytest.mark.parametrize("options", [(), ("--store-top-k", 8, "--sft-weight", 0.1)])
def test_the_held_out_divergence_falls(train, teacher, options):
    run = train("distill", "--teacher", teacher, "--steps", 10, "--lr", 2e-2, *options)
    before, after = curve(run, "held_out/divergence")
    assert after < 0.8 * before


def test_a_stored_top_k_needs_no_teacher_and_its_own_tokens(train, teacher, tmp_path):
    gone = shutil.copytree(teacher, tmp_path / "teacher")
    first = train("distill", "--teacher", gone, "--store-top-k", 4)
    shutil.rmtree(gone)
    stored = ("distill", "--stored", first / "top_k.pt")
    assert_same_run(first, train(*stored, *RECUT), ("loss", "grad_norm", "held_out/divergence"))

    other = write_rows(tmp_path / "other.jsonl", [*PAIRS[:0:-1], {**PAIRS[0], "chosen": "1"}])
    for options, message in [
        (("--data", other), "other tokens: it lacks 1 of 20"),
        (("--max-completion-tokens", 2), "other tokens"),
        (("--temperature", 2), "made with --temperature 1.0"),
        (("--stored", other), "not a file that --store-top-k wrote"),
        (("--stored", tmp_path / "absent.pt"), "No such file"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(*stored, *options)


def test_a_resumed_run_reads_its_own_top_k(train, teacher, tmp_path, monkeypatch):
    options = ("distill", "--teacher", teacher, "--store-top-k", 4, "--save-every", 2)
    unbroken, update, calls = train(*options), Trainer.update, iter(range(2))

    def fail_at_step_3(*arguments):
        if next(calls, None) is None:
            raise MemoryError
        update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", fail_at_step_3)
        with pytest.raises(MemoryError):
            train(*options, "--output", tmp_path / "stopped")
    monkeypatch.delattr(train_distill, "load_teacher")
    main("distill", "--resume", tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", unbroken, exact=True)


def test_a_teacher_with_another_tokenizer_is_refused(train, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace('"~"', '"é"'), encoding="utf-8")
    with pytest.raises(SystemExit, match="another tokenizer"):
        train("distill", "--teacher", other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sft-weight 1", "without --store-top-k"),
        ("--jsd-weight 0.1", "jsd_weight"),
        ("--kind jsd --jsd-weight 1", "jsd_weight"),
        ("--store-top-k 4 --top-p 0.9", "nothing is sampled"),
        ("--store-top-k 1 --tail renormalize", "no gradient"),
        ("--grad-noise 0.01", "backward is exact"),
        ("--stored x --teacher y", "with --stored"),
    ],
)
def test_bad_options_stop_it_at_once(capsys, options, message):
    with pytest.raises(SystemExit):
        main("distill", *options.split(), "--model", "/nowhere")
    assert message in capsys.readouterr().err.splitlines()[-1]
