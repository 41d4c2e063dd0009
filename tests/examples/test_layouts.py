import json

import pytest

from plumbing import layouts
from plumbing.files import Row
from plumbing.samples import BadRow, LeftOut


def user(text):
    return {"role": "user", "content": text}


def part(text):
    return {"type": "text", "text": text}


def bot(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("Q1"), bot("A1"), user("Q2")]
SHAREGPT = [
    {"from": "human", "value": "Q1"},
    {"from": "gpt", "value": "A1"},
    {"from": "human", "value": "Q2"},
]
HH = "\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant:"
GOOD, BAD = [bot("good")], [bot("bad")]
SCORED = {"prompt": "Q", "completion": "a", "reward": 1}
IMAGE = {"type": "image"}


def parse(layout, fields, **options):
    return layout(Row(fields, "here", **options))


PAIRS = {
    "strings": ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, ("Q", "good", "bad")),
    "a number": ({"prompt": "Q", "chosen": 4, "rejected": ""}, ("Q", "4", "")),
    "implicit strings": (
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        ("The sky is", " blue.", " black."),
    ),
    "messages": ({"prompt": CHAT, "chosen": GOOD, "rejected": BAD}, (CHAT, GOOD, BAD)),
    "messages in cells": (
        {"prompt": json.dumps(CHAT), "chosen": json.dumps(GOOD), "rejected": "bad"},
        (CHAT, GOOD, BAD),
    ),
    "implicit messages": ({"chosen": CHAT + GOOD, "rejected": CHAT + BAD}, (CHAT, GOOD, BAD)),
    "equal sides": ({"chosen": CHAT + BAD, "rejected": CHAT + BAD}, (CHAT, BAD, BAD)),
    "ultrafeedback": (
        {
            "prompt": "Q",
            "chosen": [user("Q"), *GOOD],
            "rejected": [user("Q"), *BAD],
            "messages": [user("Q"), *GOOD],
        },
        ([user("Q")], GOOD, BAD),
    ),
    "sharegpt": (
        {
            "system": "S",
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        ([SYSTEM, *CHAT], GOOD, BAD),
    ),
    "alpaca": (
        {"instruction": "Do", "input": "this", "chosen": "good", "rejected": "bad"},
        ("Do\n\nthis", "good", "bad"),
    ),
    "hh-rlhf": ({"chosen": HH + " good", "rejected": HH + " bad"}, (CHAT, GOOD, BAD)),
    "hh-rlhf, parting early": (
        {"chosen": HH + " good", "rejected": "\n\nHuman: Q1\n\nAssistant: bad"},
        (CHAT[:1], CHAT[1:] + GOOD, BAD),
    ),
    "hh-rlhf with a prompt": (
        {"prompt": HH, "chosen": "good", "rejected": "bad"},
        (CHAT, "good", "bad"),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs(name):
    fields, expected = PAIRS[name]
    chosen, rejected = parse(layouts.pair, fields)
    assert (chosen.prompt, chosen.completion, rejected.completion) == expected
    assert rejected.prompt == chosen.prompt


@pytest.mark.parametrize("pattern", ["score_{}", "{}_score", "{}_rating"])
def test_scores(pattern):
    scores = {pattern.format("chosen"): "4,5", pattern.format("rejected"): 0}
    assert [s.score for s in parse(layouts.pair, PAIRS["strings"][0] | scores)] == [4.5, 0.0]


def test_raw_ultrafeedback_gives_its_best_and_worst():
    completions = [{"response": r, "overall_score": s} for r, s in (("b", 5), ("a", 9), ("c", 2))]
    pair = parse(layouts.pair, {"instruction": "Q", "completions": completions})
    assert [(s.prompt, s.completion, s.score) for s in pair] == [("Q", "a", 9), ("Q", "c", 2)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, [("Q", "A")]),
        ({"prompt": CHAT, "completion": GOOD}, [(CHAT, GOOD)]),
        ({"instruction": "Do", "input": "", "output": "A", "text": "x"}, [("Do", "A")]),
        (
            {"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "output": "A"},
            [([SYSTEM, *CHAT], "A")],
        ),
        ({"messages": CHAT + GOOD}, [(CHAT[:1], CHAT[1:2]), (CHAT, GOOD)]),
        ({"prompt": "Q1", "messages": CHAT}, [(CHAT[:1], CHAT[1:2])]),
        ({"conversations": SHAREGPT}, [(CHAT[:1], CHAT[1:2])]),
        ({"text": HH + " good"}, [(CHAT[:1], CHAT[1:2]), (CHAT, GOOD)]),
        ({"text": "Once upon a time"}, [("", "Once upon a time")]),
        (PAIRS["strings"][0], [("Q", "good")]),
        ({"prompt": "Q", "completion": "A", "label": "1"}, [("Q", "A")]),
        ({"text": "Goal!", "label": "sports"}, [("", "Goal!")]),
        ({"prompt": "Q", "completions": ["a", "b"], "rewards": [1, 1]}, [("Q", "b")]),
        ({"prompt": "Do", "input": "this", "output": "A"}, [("Do\n\nthis", "A")]),
        ({"prompt": "Do it", "instruction": "Do", "input": "it", "output": "A"}, [("Do it", "A")]),
    ],
)
def test_demonstrations(fields, expected):
    assert [(s.prompt, s.completion) for s in parse(layouts.demonstrations, fields)] == expected


def test_questions():
    (svamp,) = parse(
        layouts.question, {"body": "Two cats.", "question": "How many?", "answer": 2.0}
    )
    assert (svamp.prompt, svamp.answer) == ("Two cats. How many?", "2.0")
    (german,) = parse(layouts.question, {"problem": "Q", "answer": "2,500"}, decimal_comma=True)
    assert german.answer == "2.500"
    (chat,) = parse(layouts.question, {"messages": CHAT + GOOD, "ground_truth": 0})
    assert (chat.prompt, chat.answer) == (CHAT, "0")


@pytest.mark.parametrize(
    "fields",
    [
        {"completions": ["a", "b"], "rewards": [1, 0]},
        {"completions": [{"Completion": "a", "reward": 1}, {"completion": "b", "reward": 0}]},
        {
            "ground_truth": "t",
            "big": {"solution": "a", "is_correct": True},
            "small": {"solution": "b", "is_correct": False},
        },
        {"chosen": "a", "rejected": "b"},
    ],
)
def test_scored_completions(fields):
    samples = parse(layouts.scored, {"question": "Q", **fields})
    assert [(s.prompt, s.completion, s.score) for s in samples] == [("Q", "a", 1), ("Q", "b", 0)]


@pytest.mark.parametrize(
    ("layout", "fields", "message"),
    [
        (layouts.pair, {"prompt": "Q", "chosen": "a"}, "rejected is missing"),
        (layouts.pair, {"prompt": "", "chosen": "a b", "rejected": "a c"}, "prompt is empty"),
        (layouts.pair, {"chosen": "yes", "rejected": "no"}, "expected a prompt"),
        (
            layouts.pair,
            {"chosen": [user("a"), *GOOD], "rejected": [user("b"), *BAD]},
            "shared prompt",
        ),
        (layouts.pair, {"prompt": CHAT, "chosen": [], "rejected": BAD}, "empty list"),
        (
            layouts.pair,
            {"prompt": [{"role": "user"}], "chosen": "a", "rejected": "b"},
            "a text content",
        ),
        (layouts.pair, PAIRS["strings"][0] | {"score_chosen": 1}, "both or none"),
        (layouts.pair, PAIRS["strings"][0] | {"score_chosen": "high"}, "finite number, got 'high'"),
        (layouts.pair, PAIRS["strings"][0] | {"score_chosen": float("nan")}, "finite number"),
        (layouts.pair, PAIRS["strings"][0] | {"score_chosen": "1,234"}, "ambiguous"),
        (layouts.pair, {"prompt": "Total", "chosen": "", "rejected": ""}, "both empty"),
        (layouts.pair, {"prompt": "\ud83d", "chosen": "a", "rejected": "b"}, "half of a"),
        (layouts.demonstrations, {"messages": CHAT[:1]}, "no assistant turn"),
        (layouts.demonstrations, {"title": "x"}, "the row has title"),
        (layouts.question, {"question": "Q", "answer": " "}, "expected an answer"),
        (layouts.scored, {"prompt": "Q", "completion": "a"}, "its reward"),
        (layouts.scored, {"prompt": "Q", "completions": ["a"], "rewards": [1, 2]}, "one length"),
        (layouts.scored, SCORED | {"logprobs": [-1, 0.5]}, "cannot be positive"),
        (layouts.scored, SCORED | {"logprobs": [None, -1]}, "finite number"),
        (layouts.scored, SCORED | {"logprobs": [-1], "completion_ids": [-3]}, "token ids"),
        (layouts.question, {"prompt": "Q", "reward_model": {"ground_truth": [1]}}, "an answer"),
        (layouts.prompt_only, {"prompt": [user([{"type": "audio"}])]}, "each part"),
        (layouts.prompt_only, {"prompt": [user([IMAGE | {"url": "a.png"}])]}, "column images"),
    ],
)
def test_bad_rows(layout, fields, message):
    with pytest.raises(BadRow, match=message):
        parse(layout, fields)


@pytest.mark.parametrize("label", [False, 0, 0.0, "0", " FALSE", -1])
@pytest.mark.parametrize("fields", [{"prompt": "Q", "completion": "A"}, {"messages": CHAT}])
def test_a_rejected_row_is_not_learnt(fields, label):
    with pytest.raises(LeftOut, match="undesirable"):
        parse(layouts.demonstrations, fields | {"label": label})


@pytest.mark.parametrize(("layout", "reward"), [(layouts.pair, 3), (layouts.demonstrations, 0)])
def test_a_tie_is_no_preference(layout, reward):
    with pytest.raises(LeftOut):
        parse(layout, {"prompt": "Q", "completions": ["a", "b"], "rewards": [reward, reward]})


def test_a_margin_stands_in_for_scores():
    def scores(fields, **options):
        return [s.score for s in layouts.pair(Row(fields, "here"), **options)]

    fields = PAIRS["strings"][0] | {"margin": 2.5}
    both = fields | {"score_chosen": 4, "score_rejected": 3}
    assert scores(fields) == scores(both, scores=False) == [2.5, 0]
    assert scores(both) == [4, 3]


def test_sharegpt_tools():
    call = {"name": "add", "arguments": {"a": 1}}
    said = {"human": "Q", "function_call": json.dumps(call), "observation": "2", "gpt": "good"}
    turns = [{"from": role, "value": value} for role, value in said.items()]
    row = Row({"conversations": turns, "tools": '[{"name": "add"}]'}, "here")
    first, second = layouts.with_tools_and_images(row, layouts.demonstrations(row))
    calling = bot("") | {"tool_calls": [{"type": "function", "function": call}]}
    assert (first.completion, second.completion) == ([calling], GOOD)
    assert second.prompt == [user("Q"), calling, {"role": "tool", "content": "2"}]
    assert first.tools == second.tools == [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize("content", ["<image>Q", [IMAGE | {"text": None}, part("Q")]])
def test_each_turn_gets_the_images_before_it(tmp_path, content):
    turns = [user(content), bot([part("go"), part("od")]), user(content), *BAD]
    row = Row({"messages": turns, "images": ["a.png", b"b"]}, "here", folder=tmp_path)
    first, second = layouts.with_tools_and_images(row, layouts.demonstrations(row))
    images = [{"path": str(tmp_path / "a.png"), "bytes": None}, {"path": None, "bytes": b"b"}]
    assert (first.prompt, first.completion) == ([user([IMAGE, part("Q")])], GOOD)
    assert (first.images, second.images) == (images[:1], images)

    row = Row({"messages": turns, "image": "a.png"}, "here")
    with pytest.raises(BadRow, match="mark 2 images, and the row has 1"):
        layouts.with_tools_and_images(row, layouts.demonstrations(row))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (SCORED | {"logprobs": [-1, -2], "completion_ids": [7, 8]}, [([-1, -2], [7, 8])]),
        (SCORED | {"old_logprobs": "[-1.5, -2]"}, [([-1.5, -2], [])]),
        (SCORED | {"sampler_logprobs": -3}, [([-3], [])]),
        (SCORED | {"logprobs": False, "completion_ids": [7]}, [(None, [])]),
        (SCORED | {"logprobs": {"content": []}}, [(None, [])]),
        ({"completions": [SCORED | {"logprobs": [-1]}, SCORED]}, [([-1], []), (None, [])]),
        (
            {"completions": ["a", "b"], "rewards": [1, 0], "logprobs": [[-1, -2], -3]},
            [([-1, -2], []), ([-3], [])],
        ),
    ],
)
def test_the_samplers_logprobs(fields, expected):
    samples = parse(layouts.scored, {"prompt": "Q", **fields})
    assert [(s.sampler_logprobs, s.completion_ids) for s in samples] == expected
