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
    assert all(is_right(row["chosen"], row["answer"]) for row in rows)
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
