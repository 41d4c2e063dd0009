import copy

import pytest
import torch
import transformers

import train_grpo
from plumbing import rollouts, sampling
from plumbing.models import Policy
from plumbing.samples import Sample
from plumbing.tokens import Encoder

from .runs import small_run


@pytest.fixture
def start(tiny_model, pairs_file):
    """`start(*options)` gives a policy with peaked logits, and two prompts of unequal length."""

    def make(*options):
        args = train_grpo.parse([*small_run(tiny_model, pairs_file), *map(str, options)])
        encoder = Encoder(args)
        policy = Policy(args, encoder)
        policy.network.get_decoder().norm.weight.data *= 4
        return policy, [encoder.encode_prompt(Sample(text)) for text in ("Q", "A longer one")]

    return make


def drawn_ids(policy, prompts, **options):
    torch.manual_seed(0)
    return [sample.completion_ids for sample in sampling.sample(policy, prompts, 8, **options)]


@pytest.mark.parametrize("options", [(), ("--top-p", 0.8)])
def test_samples_come_from_the_distribution_that_scores_them(start, options):
    sizes = ("--max-completion-tokens", 1, "--sample-batch-size", 2000, "--micro-batch-size", 2000)
    policy, (short, long) = start("--temperature", 1.7, *sizes, *options)
    drawn = sampling.sample(policy, [short] * 30 + [long], 50)[:1500]
    by_token = {sample.completion_ids[0]: sample for sample in drawn}
    probs = policy.logprobs(list(by_token.values()))[:, 0].exp()
    counts = torch.tensor([sample.completion_ids[0] for sample in drawn]).bincount()[list(by_token)]
    assert ((counts - 1500 * probs).abs() < 4 * (1500 * probs).sqrt() + 1).all()
    assert probs.sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (None, 0.7), (6, 0.7), (500, 0.9)])
def test_supports_and_log_probs_are_those_of_transformers_filters(start, top_k, top_p):
    options = ("--top-k", top_k) if top_k else ()
    policy, prompts = start("--temperature", 1.5, "--top-p", top_p, *options)
    policy.encoder.stop_ids = list(range(20))
    samples, exact = sampling.sample(policy, prompts, 3), copy.deepcopy(policy.network).double()
    assert len({len(sample.completion_ids) for sample in samples}) > 1
    for sample, found in zip(samples, policy.logprobs(samples), strict=True):
        ids = torch.tensor(sample.completion_ids)
        logits = exact(torch.tensor([sample.prompt_ids + sample.completion_ids])).logits
        scores = logits[0, -len(ids) - 1 : -1].detach() / 1.5
        scores = transformers.TopKLogitsWarper(top_k or 500)(None, scores)
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
        kept = [row.isfinite().nonzero()[:, 0].tolist() for row in scores]
        assert list(map(sorted, sample.support)) == kept
        expected = scores.log_softmax(-1).gather(1, ids[:, None])[:, 0]
        torch.testing.assert_close(found[: len(ids)], expected.float(), atol=1e-4, rtol=0)
    assert sampling.sample(policy, prompts, greedy=True)[0].support is None


def test_top_p_alone_keeps_a_bounded_number_of_ids(start, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_NUCLEUS", 7)
    policy, prompts = start("--top-p", 0.99, "--temperature", 50)
    assert {len(ids) for sample in sampling.sample(policy, prompts) for ids in sample.support} == {
        7
    }


@pytest.mark.parametrize("options", [(), ("--lora", 2)])
def test_no_setting_of_a_checkpoint_changes_a_sample(start, options):
    policy, prompts = start(*options)
    policy.encoder.stop_ids = list(range(20))
    before = [drawn_ids(policy, prompts, greedy=greedy) for greedy in (False, True)]
    config = policy.network.generation_config
    config.update(do_sample=True, top_k=3, top_p=0.5, temperature=0.1, typical_p=0.2, min_p=0.3)
    config.update(epsilon_cutoff=0.05, suppress_tokens=list(range(40, 90)), min_new_tokens=7)
    config.update(repetition_penalty=5.0, num_beams=2, num_return_sequences=2, stop_strings=["a"])
    config.update(forced_eos_token_id=9, return_dict_in_generate=True)
    assert [drawn_ids(policy, prompts, greedy=greedy) for greedy in (False, True)] == before
    assert policy.network.generation_config is config  # it is saved with the model


def test_sampling_ends_at_the_encoder_s_stop_ids(start):
    policy, prompts = start()
    policy.encoder.stop_ids = stops = list(range(30, 45))
    samples = sampling.sample(policy, prompts, 16)
    assert {sample.finished for sample in samples} == {True, False}
    for sample in samples:
        *body, last = sample.completion_ids
        assert not set(body) & set(stops)
        assert sample.finished == (last in stops)
        assert sample.finished or len(body) == 7


def test_special_tokens_reach_the_reward(start, monkeypatch):
    policy, prompts = start()
    tokenizer, text = policy.encoder.tokenizer, "<answer>7</answer> from 2+5"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<answer>", "</answer>"]})
    monkeypatch.setattr(sampling, "_generate", lambda *_: [[*tokenizer.encode(text), 0, 0]])
    (sample,) = sampling.sample(policy, prompts[:1])
    sample.answer = "7"
    assert sample.completion == text
    assert rollouts.verify(policy.args, [sample])["accuracy"] == 1
