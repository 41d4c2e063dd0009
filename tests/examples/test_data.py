import io
from argparse import Namespace
from types import SimpleNamespace

import datasets
import PIL.Image
import pytest

from plumbing import data, generated
from plumbing.samples import Sample
from plumbing.verifiers import is_right

from .runs import PAIRS, write_rows
from .test_layouts import bot, user


def test_no_prompt_is_on_both_sides_of_the_split():
    items = [Sample(f"Q{i}") for i in range(30)]
    items += [Sample([user(f"Q{i}"), bot("A"), user("And?")]) for i in range(30)]
    train, held_out = data.split(items, 11)
    assert (len(train), len(held_out)) == (50, 10)
    assert [s.prompt for s in held_out[:5]] == [s.prompt[0]["content"] for s in held_out[5:]]
    assert data.split(items[::-1], 11)[1] == held_out[::-1]
    assert len(data.split(items, 1000)[1]) == 12


def test_generated_pairs_prefer_a_right_answer():
    rows = [row.fields for row in generated.additions()]
    assert all(is_right(row["chosen"], row["answer"]) for row in rows[:32])
    assert all(row["chosen"].rstrip(".").endswith(f" {row['answer']}") for row in rows)
    assert min(row["score_chosen"] - row["score_rejected"] for row in rows) > 0
    assert len({frozenset(row["prompt"][8:-1].split(" + ")) for row in rows}) == len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "a"}, "rejected is missing"),
        ({**PAIRS[0], "prompt": [{"role": "judge", "content": "Q"}]}, "the model's chat template"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(train, tmp_path, capsys, row, message):
    path = write_rows(tmp_path / "a.jsonl", [*PAIRS[:2], row])
    with pytest.raises(SystemExit, match=f"a.jsonl:3: {message}"):
        train("dpo", "--data", path)
    assert list(tmp_path.iterdir()) == [path]

    train("dpo", "--data", path, "--skip-bad-rows")
    printed = capsys.readouterr().err
    assert f"a.jsonl:3: skipped: {message}" in printed
    assert "2 to train on" in printed


def test_an_empty_file(train, tmp_path):
    with pytest.raises(SystemExit, match="no usable rows"):
        train("sft", "--data", write_rows(tmp_path / "a.jsonl", []))


def load(reader, path, held_out=0, **options):
    """Samples as they reach the encoder."""
    encoder = SimpleNamespace(
        encode=lambda s: s, encode_prompt=lambda s: s, check_pair=lambda *_: 0
    )
    args = Namespace(data=str(path), held_out=held_out, skip_bad_rows=False)
    return reader(args, encoder, **options)


def png(shade):
    PIL.Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_rows_left_out_and_unused_columns_are_named(tmp_path, capsys):
    rows = [{"prompt": "Q", "completion": "A", "label": n % 2, "ID": n, "x": ""} for n in range(5)]
    rows += [{"prompt": "Q", "completions": ["a", "b"], "rewards": [0, 0]}]
    path = write_rows(tmp_path / "a.jsonl", rows)
    assert len(load(data.demonstrations, path)[0]) == 2
    assert capsys.readouterr().err.splitlines() == [
        f"3 rows left out: its label marks it as undesirable (first at {path}:1)",
        f"1 row left out: none of its completions is rewarded (first at {path}:6)",
        f"{path}: columns not used: id",
    ]


@pytest.mark.parametrize("answers", [True, False])
def test_verls_layout(tmp_path, answers):
    row = {
        "data_source": "gsm8k",
        "prompt": [user("Q")],
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "Extra_Info": {"index": 3},
    }
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    (sample,), _ = load(data.prompts, tmp_path / "a.parquet", answers=answers)
    assert (sample.prompt, sample.answer, sample.row) == ([user("Q")], "007", row)


@pytest.mark.parametrize("form", ["paths", "image", "images"])
def test_images_tools_and_margins_are_split_written_and_read_back(tmp_path, form):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {name: {"type": "string"}}}}
        for name in "fg"
    ]
    pair = {"prompt": "Q", "chosen": "a", "rejected": "b", "tools": tools}
    rows = [pair | {"margin": n} for n in range(10)]
    for n, row in enumerate(rows):
        (tmp_path / f"{n}.png").write_bytes(png(n))
        stored = {"bytes": png(n), "path": "same.png"}
        row[form.replace("paths", "image")] = {"paths": f"{n}.png", "image": stored}.get(
            form, [stored]
        )
    if form == "paths":
        path = write_rows(tmp_path / "a.jsonl", rows)
    else:
        feature = datasets.Image() if form == "image" else datasets.List(datasets.Image())
        path = tmp_path / "a.parquet"
        datasets.Dataset.from_list(rows).cast_column(form, feature).to_parquet(path)

    def contents(pairs):
        return [
            (
                a.score - b.score,
                datasets.Image().decode_example(*b.images).getpixel((0, 0)),
                b.tools,
            )
            for a, b in pairs
        ]

    train, held_out = load(data.pairs, path, held_out=2)
    assert len(held_out) == 2
    assert sorted(contents(train + held_out)) == [(n, n, tools) for n in range(10)]
    (tmp_path / "run").mkdir()
    data.write_pairs(tmp_path / "run" / "pairs.jsonl", train + held_out)
    again = load(data.pairs, tmp_path / "run" / "pairs.jsonl", held_out=2)
    assert list(map(contents, again)) == [contents(train), contents(held_out)]


def test_completions_of_other_images_are_other_groups(tmp_path):
    for n in range(2):
        (tmp_path / f"{n}.png").write_bytes(png(n))
    rows = [
        {"prompt": "Q", "image": f"{n % 2}.png", "completion": "a", "reward": n} for n in range(4)
    ]
    groups, _ = load(data.scored_groups, write_rows(tmp_path / "a.jsonl", rows))
    assert [[sample.score for sample in group] for group in groups] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_run_that_cannot_use_images_says_so(train, tmp_path, name):
    (tmp_path / "a.png").write_bytes(png(0))
    path = write_rows(tmp_path / "a.jsonl", [PAIRS[0], PAIRS[1] | {"images": ["a.png"]}])
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: it has images"):
        train(name, "--data", path)
