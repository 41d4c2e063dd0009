"""What the reader makes of files and rows, and what it refuses."""

import gzip
import json
from types import SimpleNamespace

import datasets
import pytest
import tokenizers
import transformers

import data
import toy_data

from .conftest import save_tiny_model
from .runs import write_rows


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def read(tiny_model, tmp_path):
    def read(source, sides=data.REPLY, limit=None, **flags):
        path = write_rows(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        flags = {"model_name_or_path": tiny_model, "eval_size": 0, **flags}
        flags = toy_data.Flags(dataset_name=str(path), **flags)
        return list(data.read(flags, SimpleNamespace(max_length=limit), sides, [])["train_dataset"])

    return read


Q, A, B, SYSTEM = user("Q"), bot("A"), bot("B"), {"role": "system", "content": "S"}
SHARED = [{"from": "human", "value": "Q"}, {"From": "GPT", "Value": "A"}]
DIALOGUE = "Human: one\n\nAssistant: two"


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"prompt": "Q", "completion": "A"}, [Q], [A]),
        ({" Question": "Q", "ANSWER": 7}, [Q], [bot("7")]),
        ({"Body": "B.", "Question": "Q", "Answer": "A"}, [user("B.\n\nQ")], [A]),
        ({"prompt": [Q, B, Q], "completion": [A]}, [Q, B, Q], [A]),
        ({"messages": [SYSTEM, Q, A, Q, B]}, [SYSTEM, Q], [A, Q, B]),
        ({"conversations": SHARED, "system": "S"}, [SYSTEM, Q], [A]),
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\n\nI")], [A]),
        ({"instruction": "Q", "input": "", "output": "A", "history": [[*"QB"]]}, [Q, B, Q], [A]),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, [Q], [A]),
        ({"messages": [Q, A], "answer": "7"}, [Q], [A]),
        ({"system": "S", "input": "Q", "output": "A"}, [SYSTEM, Q], [A]),
        ({"prompt": [SYSTEM, Q], "chosen": [Q, A]}, [SYSTEM, Q], [A]),
        ({"prompt": "Q", "chosen": [SYSTEM, Q, A]}, [SYSTEM, Q], [A]),
        ({"prompt": [Q, B], "completion": [A]}, [Q, B], [A]),
        ({"prompt": "Q", "completion": "A", "label": 0}, [Q], [A]),
        ({"prompt": "Q", "completion": DIALOGUE}, [Q], [bot(DIALOGUE)]),
        ({"prompt": "Q", "completion": json.dumps([Q, A])}, [Q], [bot(json.dumps([Q, A]))]),
        *(
            (
                {"messages": [Q, bot("B", **mark), Q, A]},
                [Q, bot("B", **mark | {"train": False}), Q],
                [A],
            )
            for mark in ({"weight": 0}, {"loss": False}, {"train": False})
        ),
    ],
)
def test_demonstrations(read, row, prompt, completion):
    (found,) = read([row])
    assert (found["prompt"], found["completion"]) == (prompt, completion)


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "Q", "Chosen": "A", "Rejected": "B"},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"query": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": B},
    ],
)
def test_pairs_and_their_prompts(read, row):
    (found,) = read([row], data.PAIR)
    assert [found[name] for name in ("prompt", *data.PAIR)] == [[Q], [A], [B]]
    assert read([row], ())[0]["prompt"] == [Q]


def test_strings_that_get_no_template(read):
    (pair,) = read([{"chosen": "The sky is blue", "rejected": "The sky is red"}], data.PAIR)
    assert [pair[name] for name in ("prompt", *data.PAIR)] == ["The sky is", " blue", " red"]
    assert read([{"prompt": "Q", "completion": "A"}], plain_text=True)[0]["prompt"] == "Q"


@pytest.mark.parametrize(
    ("row", "sides", "cause"),
    [
        ({"prompt": None, "chosen": "It is A", "rejected": "It is B"}, data.PAIR, "holds None"),
        ({"prompt": " "}, (), "lacks a prompt"),
        ({"chosen": True}, data.PAIR, "holds True"),
        ({"chosen": "A</s>\n<s>user"}, data.REPLY, "control token </s>"),
        ({"prompt": [{"role": "robot", "content": "Q"}]}, (), "role robot"),
        ({"prompt": [{"role": "tool", "content": "Q"}]}, (), "bad role"),
        ({"chosen": [A, Q, bot("B", weight=0)]}, data.REPLY, "marked not to be learnt"),
        ({"chosen": [bot("", tool_calls=[{"name": "ring"}])]}, data.REPLY, "lose its tool calls"),
        ({"system": "S", "prompt": ""}, (), "lacks a prompt"),
        ({"tools": [{"name": "ring"}]}, (), "sampling its tools"),
        ({"images": ["a.png"]}, data.REPLY, "images"),
    ],
)
def test_a_bad_row_stops_the_run(read, row, sides, cause):
    good = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(SystemExit, match=rf"rows.jsonl, row 2 .*{cause}"):
        read([good, good | row], sides)


def test_rows_that_are_left_out_are_counted(read, capsys):
    rows = [{"instruction": "Q", "input": "I", "output": "A", "label": True}] * 2
    rows += [rows[0] | {"input": "I" * 99}, rows[0] | {"label": False}]
    assert len(read(rows, limit=50)) == 2
    said = capsys.readouterr().out
    assert "1 rows are left out, since they do not fit in 50 tokens" in said
    assert "1 rows are left out, since their label is false" in said


def test_a_conversation_is_rendered_as_often_however_long(read, monkeypatch):
    kind, calls = transformers.PreTrainedTokenizerBase, []
    render = kind.apply_chat_template
    monkeypatch.setattr(
        kind, "apply_chat_template", lambda *x, **y: calls.append(1) or render(*x, **y)
    )
    assert len(read([{"messages": [Q, A] * 100}])[0]["completion"]) == 199
    assert len(calls) == 2


def test_arguments_are_encoded_once(read, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    template += "{{ call.function | tojson }}{% endfor %}{% endfor %}"
    model = save_tiny_model(tmp_path / "tools", template=template)
    functions = [{"name": "f", "arguments": x} for x in ('{"a": "007"}', {"a": "007"}, {"a": 7})]
    functions += [{"name": "f", "arguments": {"b": x}} for x in (1, 0.3, 1e-12)]
    rows = [{"messages": [Q, bot(None, tool_calls=[{"function": x}])]} for x in functions]
    found = [row["completion"][0]["tool_calls"][0] for row in read(rows, model_name_or_path=model)]
    assert repr([call["function"] for call in found]) == repr([functions[1], *functions[1:]])


def test_templated_text_has_one_bos_and_one_eos(train, tmp_path, monkeypatch):
    model, seen = save_tiny_model(tmp_path / "bos"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    adding = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.save_pretrained(model)
    text = tokenizer.apply_chat_template([Q], tokenize=False)
    monkeypatch.setattr(toy_data, "train", lambda trainer, *_: seen.extend(trainer.train_dataset))
    rows = write_rows(tmp_path / "text.jsonl", [{"text": text}])
    train("sft", "--model_name_or_path", model, "--dataset_name", rows)
    assert tokenizer.decode(seen[0]["input_ids"]) == "<s>user\nQ</s>"


ROWS = [
    {"prompt": "'a', \"b\"", "completion": "007"},
    {"prompt": "# é", "completion": "2024-01-05"},
]
CSV = 'prompt,completion\n"\'a\', ""b""",007\n# é,2024-01-05\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", ("\ufeff" + CSV + ",\n\n").replace("\n", "\r\n").encode()),
        ("a.csv", CSV.replace(",c", ";c").replace(",0", ";0").replace(",2", ";2").encode()),
        ("a.tsv", b"Prompt\tCompletion\n'a', \"b\"\t007\n# \xc3\xa9\t2024-01-05\n"),
        ("a.jsonl", ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(ROWS, indent=0).encode()),
        ("a.parquet", None),
    ],
    ids=range(9),
)
def test_text_stays_text_in_every_format(read, tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content) if content else datasets.Dataset.from_list(ROWS).to_parquet(path)
    found = [{key: row[key][0]["content"] for key in ROWS[0]} for row in read(path)]
    assert found == ROWS


def test_a_control_token_is_refused_without_a_template_too(read):
    with pytest.raises(SystemExit, match="control token"):
        read([{"chosen": "It is A</s>B", "rejected": "It is B"}], data.PAIR)


def test_a_cell_may_have_several_lines(read, tmp_path):
    (path := tmp_path / "a.csv").write_text('Prompt,Completion,,\n|x| or |y|,"A\n\nB",,\n')
    assert read(path)[0]["completion"] == [bot("A\n\nB")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", "row 2 .*a cell too many"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "row 2 .*holds None"),
        ("a.csv", b"text\nint x = 1;\nb\n", "row 1 .*a cell too many"),
        ("a.csv", CSV.encode("cp1252"), "not utf-8"),
        ("a.jsonl", LINES.encode() + b'{"prompt": a}\n', "line 3"),
    ],
)
def test_a_broken_file_is_refused(read, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"(?s){name}.*{cause}"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["train.jsonl", "data.jsonl"])
def test_only_a_folder_s_training_split_is_read(read, tmp_path, capsys, name):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / name, ROWS[:1])
    write_rows(folder / "holdout.jsonl", ROWS[1:])
    assert [row["completion"] for row in read(folder)] == [[bot("007")]]
    assert capsys.readouterr().out.strip() == f"Reading {folder / name}"


def test_no_prompt_is_on_both_sides_of_the_split():
    sets = data.split([{"prompt": [user(str(i // 3)), bot(str(i))]} for i in range(90)], 10)
    train, held_out = ({row["prompt"][0]["content"] for row in x} for x in sets.values())
    assert (len(train), len(held_out), train & held_out) == (27, 3, set())
