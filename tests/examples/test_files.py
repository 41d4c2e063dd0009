import gzip
import json

import datasets
import pytest

from plumbing import layouts
from plumbing.files import read_rows

RECORDS = [
    {
        "prompt": 'Say "é";\nnow, please',
        "chosen": "007",
        "rejected": "None",
        "score_chosen": 8.5,
        "score_rejected": -1,
    },
    {
        "prompt": "When?",
        "chosen": "2024-01-01",
        "rejected": "",
        "score_chosen": 1.125,
        "score_rejected": 0,
    },
]
EXPECTED = [
    ('Say "é";\nnow, please', "007", "None", 8.5, -1.0),
    ("When?", "2024-01-01", "", 1.125, 0.0),
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
JSON = json.dumps(RECORDS, indent=2)
CSV = (
    "prompt,chosen,rejected,score_chosen,score_rejected\n"
    '"Say ""é"";\nnow, please",007,None,8.5,-1\n'
    "When?,2024-01-01,,1.125,0\n"
)
SEMICOLONS = (
    "Prompt;CHOSEN;Rejected;Score Chosen;score-rejected\n"
    '"Say ""é"";\nnow, please";007;None;8,5;-1\n'
    "When?;2024-01-01;;1,125;0\n"
)
FORMS = {
    "a.jsonl": JSONL,
    "blank lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n\n"),
    "case.JSONL": JSONL.replace('"prompt"', '"Prompt"', 1),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS),
    "joined.json": "\ufeff".join(json.dumps(record, indent=2) for record in RECORDS),
    "a[1].json": "\n " + JSON,
    "a.csv": CSV,
    "blank lines.csv": "\n" + CSV.replace("-1\n", "-1\n\n,,,,\n") + "\n",
    "semicolons.csv": SEMICOLONS,
    "title.csv": "sep=;\nOur pairs, 2026\n" + SEMICOLONS,
    "spaces.csv": CSV.replace(",", ", ").replace("now,  ", "now, "),
    "tabs.tsv": CSV.replace(",", "\t").replace("now\t", "now,"),
}


def read(source):
    pairs = map(layouts.pair, read_rows(str(source), layouts.COLUMNS))
    return [(a.prompt, a.completion, b.completion, a.score, b.score) for a, b in pairs]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_form_of_a_file_changes_nothing(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == EXPECTED


def test_compressed_json_lines(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    assert read(tmp_path / "a.jsonl.gz") == EXPECTED


def test_parquet(tmp_path):
    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "pairs").mkdir()
    return tmp_path / "pairs"


def test_a_folder_of_parquet(folder):
    datasets.Dataset.from_list(RECORDS).to_parquet(folder / "train.parquet")
    assert read(folder) == EXPECTED


CARD = "---\nconfigs:\n- config_name: default\n  data_files: b.csv\n---\n"


@pytest.mark.parametrize(
    ("files", "copies", "unread"),
    [
        ({"train.jsonl": JSONL, "extra.jsonl": JSONL, "more/a[1].csv": CSV}, 3, None),
        ({"train.csv": CSV, "test.jsonl": JSONL, "stats.json": "{}"}, 1, "stats.json, test.jsonl"),
        ({"train.csv": CSV, "test.csv": CSV, "images/train/a.png": ""}, 1, "test.csv"),
        ({"train.jsonl": JSONL, "results.csv": "a,b\n1,2\n"}, 1, "results.csv"),
        ({"train.jsonl": ""}, 0, None),
        ({"README.md": CARD, "a.csv": CSV, "b.csv": CSV}, 1, "a.csv"),
    ],
)
def test_a_folder_reads_as_its_files_do(folder, capsys, files, copies, unread):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    assert read(folder) == copies * EXPECTED
    printed = capsys.readouterr().out
    assert printed.endswith(f"no data: {unread}\n") if unread else not printed


def test_other_forms_in_a_folder_go_through_load_dataset(folder):
    (folder / "train.txt").write_text("Once\nupon\n")
    assert [row.fields["text"] for row in read_rows(str(folder), {"text"})] == ["Once", "upon"]


def test_types_may_differ_from_row_to_row(tmp_path):
    answers = ["007", 7, 7.0, None, "2024-01-01", [1], 2**70]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"answer": a}) for a in answers))
    rows = read_rows(str(tmp_path / "a.jsonl"), {"answer"})
    assert [repr(row.fields.get("answer")) for row in rows] == list(map(repr, answers))


@pytest.mark.parametrize(
    ("source", "asked"),
    [
        ("org/set", ("org/set", None, "train")),
        ("org/set:v2@test[:9]", ("org/set", "v2", "test[:9]")),
    ],
)
def test_hub_names(monkeypatch, source, asked):
    def load_dataset(name, config, split):
        assert (name, config, split) == asked
        return datasets.Dataset.from_list(RECORDS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read(source) == EXPECTED


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("blank lines.jsonl", [2, 5]),
        ("a[1].json", [3, 10]),
        ("blank lines.csv", [3, 7]),
        ("title.csv", [4, 6]),
    ],
)
def test_rows_know_their_lines(tmp_path, name, lines):
    path = tmp_path / name
    path.write_text(FORMS[name], encoding="utf-8")
    assert [row.where for row in read_rows(str(path), {"prompt"})] == [f"{path}:{n}" for n in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "x"\n' + JSONL, "a.jsonl:4: bad JSON"),
        ("a.jsonl", JSONL + "3\n", "a.jsonl:3: expected an object"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "a.jsonl:1: two fields"),
        ("a.json", JSON.replace('"When?"', "When"), "a.json:10: bad JSON"),
        ("a.json", json.dumps([*RECORDS, 3]), "a.json, row 3: expected an object"),
        ("a.jsonl.xz", "text, not an archive", "a.jsonl.xz: not readable"),
        ("a.json", JSON[:-2], "a.json:15: bad JSON"),
        ("a.csv", CSV + "a,b,c,1,5,0\n", "a.csv:5: 6 cells under a header of 5"),
        ("a.csv", CSV + "a,b\n", "a.csv:5: 2 cells"),
        ("a.csv", CSV + '"a,b,c,1,0\nd,e,f,1,0\n', "a.csv:5: bad CSV"),
        ("a.csv", "a,b,c\n", "a.csv:1: no header"),
        ("a.csv", "prompt,chosen,Chosen\n", "a.csv:1: two columns"),
        ("a.csv", CSV.encode("cp1252"), "a.csv:2: not UTF-8"),
        ("a.parquet", "text", "a.parquet: not readable as Parquet"),
        ("a.jsonl.gz", "text", "a.jsonl.gz: not readable"),
        ("a.xlsx", "", "a.xlsx: expected a .json"),
        ("a.jsonl", None, "a.jsonl: no such file"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(SystemExit, match=message):
        read(tmp_path / name)
