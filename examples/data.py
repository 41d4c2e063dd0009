"""What a script loads: its data set, in TRL's layouts, and its model."""

import copy
import hashlib
import json
import re
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import duckdb
import huggingface_hub
import peft
from transformers import AutoModelForSequenceClassification, AutoProcessor, utils
from trl.data_utils import common_prefix_length, extract_prompt, prepare_multimodal_messages
from trl.trainer.utils import create_model_from_path, get_peft_config, get_quantization_config

Row = dict[str, Any]
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}
PROMPTS = "prompt", "question", "problem", "instruction", "query", "input"
PAIR, REPLY = ("chosen", "rejected"), ("completion",)
NOT_DATA, LOST = r"(?i)(h[eo]ld.?out[^/]*|\.(png|jpe?g|webp))$", r"images?|column[1-9]\d*"
MERGED = tempfile.TemporaryDirectory()
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each run.


def load_processor(name: str) -> Any:
    if utils.find_adapter_config_file(name) and not utils.has_file(name, "tokenizer_config.json"):
        name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    return AutoProcessor.from_pretrained(name)


def load_model(flags: Any, reward: bool = False, name: str = "") -> Row:
    """A trainer's model and LoRA. An adapter trains on with `--use_peft`, or else is merged in."""
    if utils.find_adapter_config_file(name := name or flags.model_name_or_path):
        lora, processor = peft.PeftConfig.from_pretrained(name), load_processor(name)
        base = load_model(flags, lora.task_type == "SEQ_CLS", lora.base_model_name_or_path)["model"]
        size = len(getattr(processor, "tokenizer", processor))  # It may have added tokens.
        base.resize_token_embeddings(max(size, base.get_input_embeddings().num_embeddings))
        adapter = peft.PeftModel.from_pretrained(base, name, is_trainable=True)
        if flags.use_peft:
            return {"model": adapter}
        head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
        if head and [*head.children(), *embedding.children()]:  # If tied, a merge changes both.
            head = next(layer for layer in head.modules() if "weight" in layer._parameters)
            head.weight, base.config.tie_word_embeddings = copy.deepcopy(head.weight), False
        adapter.merge_and_unload().save_pretrained(name := tempfile.mkdtemp(dir=MERGED.name))
    new = {"architecture": AutoModelForSequenceClassification, "num_labels": 1} if reward else {}
    options = {"dtype": flags.dtype, "attn_implementation": flags.attn_implementation}
    options |= {"quantization_config": get_quantization_config(flags), "device_map": None}
    model = create_model_from_path(name, **options, **new)
    return {"model": model, "peft_config": get_peft_config(flags)}


def read_file(name: str) -> list[Row]:
    """`load_dataset` would read 007 as 7 in CSV and JSON, and 2024-01-05 as a time."""
    path = datasets.DownloadManager().download_and_extract(name)
    if re.search(r"(?i)\.[ct]sv(\.\w+)?$", name):
        fixed = {"quotechar": '"', "escapechar": '"', "comment": "", "null_padding": True}
        csv = duckdb.read_csv(path, header=True, all_varchar=True, parallel=False, **fixed)
        return [dict(zip(csv.columns, row, strict=True)) for row in csv.fetchall()]
    if re.search(r"(?i)\.jsonl?(\.\w+)?$", name):  # an array, or a row on each line
        text = Path(path).read_text(encoding="utf-8-sig").strip("[] \n")
        return json.loads("[" + re.sub(r"\}(?=\s*\n\{)", "},", text) + "]")
    return datasets.load_dataset("parquet", data_files=path, split="train").to_list()


def take(row: Row, *names: str) -> Any:
    return next((row.pop(name) for name in names if name in row), None)


def turns(value: Any, role: str) -> list[Row]:
    """Messages whose content is a text, from a text or from TRL's or ShareGPT's messages."""
    if type(value) in (str, int, float):
        return [{"role": role, "content": str(value)}]
    if not value or not isinstance(value, list | dict):
        raise ValueError(f"the column for the {role}'s text is missing, or holds {value!r}")
    found = []
    for turn in value if isinstance(value, list) else [value]:
        turn = {key.lower(): x for key, x in turn.items() if x is not None}
        who = str(take(turn, "role", "from")).lower()
        text = turn.pop("content", turn.pop("value", "" if "tool_calls" in turn else None))
        if who not in (*ROLES, *ROLES.values()) or text is None:
            raise ValueError(f"a turn has the role {who} and the text {text!r:.40}")
        if isinstance(text, list):
            text = "".join("<image>" if x["type"] == "image" else x["text"] for x in text)
        for call in (call.get("function", call) for call in turn.get("tool_calls", [])):
            if isinstance(call.get("arguments"), str):
                call["arguments"] = json.loads(call["arguments"])
        turn.update([("train", False) for mark in ("weight", "loss") if not turn.get(mark, True)])
        found.append({**turn, "role": ROLES.get(who, who), "content": str(text)})
    return found


def conversation(row: Row, sides: tuple[str, ...]) -> Row:
    """The prompt and each of `sides`, as messages."""
    start = turns(system, "system") if (system := take(row, "system")) else []
    for question, answer in take(row, "history") or []:
        start += turns(question, "user") + turns(answer, "assistant")
    if {"messages", "conversations"} & set(row) and not {"completion", "output"} & set(row):
        given = take(row, "messages", "conversations")  # In a CSV file they are JSON.
        start += turns(json.loads(given) if isinstance(given, str) else given, "user")
    elif set(PROMPTS) & set(row):  # with SVAMP's body and Alpaca's input
        start += turns(take(row, *PROMPTS), "user")
        parts = take(row, "body"), start[-1]["content"], take(row, "input")
        start[-1]["content"] = "\n\n".join(str(part) for part in parts if part not in (None, ""))

    def ending_in(*names: str) -> list[Row]:  # A reply may hold its prompt too.
        reply = turns(take(row, *names), "assistant")
        repeated = reply[:-1] if reply[0]["role"] != "assistant" else []
        return start[: next((i for i, x in enumerate(start) if x in repeated), None)] + reply

    if sides == PAIR:
        wholes = [ending_in(side) for side in sides]
        seam = len(extract_prompt(dict(zip(sides, wholes, strict=True)))["prompt"])
    elif sides == REPLY:
        answered = start and start[-1]["role"] == "assistant" and "completion" not in row
        names = "completion", "output", "response", "chosen", "answer"
        wholes = [start if answered else ending_in(*names)]
        said = ((i, x) for i, x in enumerate(wholes[0]) if answered or i >= len(start))
        seam = next((i for i, x in said if x["role"] == "assistant" and x.get("train", True)), 0)
    else:
        wholes = [start if start[bool(system) :] else ending_in("chosen")]
        seam = len(wholes[0]) - (wholes[0][-1]["role"] == "assistant")
    if not any(turn["content"].strip() for turn in wholes[0][:seam] if turn["role"] != "system"):
        raise ValueError("it lacks a prompt, or a reply to learn")
    if any(x["role"] == "assistant" and not x.get("train", 1) for y in wholes for x in y[seam:]):
        raise ValueError("a turn that is marked not to be learnt follows one that is learnt")
    return {"prompt": wholes[0][:seam]} | {side: wholes[i][seam:] for i, side in enumerate(sides)}


def convert(row: Row, sides: tuple[str, ...], processor: Any, plain: bool) -> Row:
    """The row as TRL takes it, with `prompt_ids` and `completion_ids` for its longest last turn."""
    tokenizer = getattr(processor, "tokenizer", processor)
    bos, eos = tokenizer.decode(tokenizer("").input_ids[:1]), tokenizer.eos_token
    if not {*PROMPTS, "messages", "conversations"} & set(row):
        if sides == REPLY and isinstance(text := take(row, "text"), str):  # TRL adds BOS and EOS.
            return {"text": re.sub(rf"{re.escape(eos)}\s*\Z", "", text).removeprefix(bos)}
        if sides == PAIR and all(isinstance(row.get(x), str) for x in PAIR):  # They share a start.
            row |= extract_prompt(row)
            plain = True
    as_text = isinstance(next((row[name] for name in PROMPTS if name in row), None), str)
    new, tools = conversation(row, sides), take(row, "tools") or []
    tools = json.loads(tools) if isinstance(tools, str) else tools
    wholes = [new["prompt"] + new[side] for side in sides]
    if plain or not processor.chat_template:
        if any(len(side) != 1 for side in new.values()):
            raise ValueError("it has several turns, which need a chat template")
        new = {name: side[0]["content"].removeprefix(bos) for name, side in new.items()}
        ends = ["", *(new[side].removesuffix(eos) + eos for side in sides)]
        texts = [bos + new["prompt"] + end for end in ends]
    else:
        parts = list if processor is tokenizer else prepare_multimodal_messages
        render = partial(processor.apply_chat_template, tools=tools or None, tokenize=False)
        asked = wholes[0][:-1] if sides else new["prompt"]
        texts = [render(parts(asked), add_generation_prompt=True)]
        texts += [render(parts(whole)).rstrip() for whole in wholes]
        calls = [x.get("function", x) for y in wholes for z in y for x in z.get("tool_calls", [])]
        if any(call["name"] not in "".join(texts) for call in calls) or (tools and not sides):
            raise ValueError("the template would lose its tool calls, or sampling its tools")
        new["tools"] = json.dumps(tools)
    prompt, *others = tokenizer(texts, add_special_tokens=False).input_ids
    seam = common_prefix_length(prompt, ids := max(others, key=len, default=prompt))
    return {**new, "as_text": as_text, "prompt_ids": ids[:seam], "completion_ids": ids[seam:]}


def read(flags: Any, config: Any, sides: Any, toy: list[Row], more: Any = lambda *_: None) -> Row:
    """A trainer's data sets and processor. `more(row, new)` moves further columns to `new`."""
    processor = load_processor(flags.model_name_or_path)
    tokens = getattr(processor, "tokenizer", processor).added_tokens_decoder.values()
    control = "|".join(re.escape(x.content) for x in tokens if x.special and x.content != "<image>")
    files, rows, notes = [name := flags.dataset_name or ""], [], Counter[str]()
    limit, plain = getattr(config, "max_length", None) or sys.maxsize, flags.plain_text
    if name and not Path(name).is_file():
        splits = datasets.load_dataset_builder(name, flags.dataset_config).config.data_files
        files = [x for x in splits[flags.dataset_train_split] if not re.search(NOT_DATA, x)]
    for file in files:
        print("Reading", place := file or "the generated data")
        try:
            table = read_file(file) if file else toy
            table = [{"_".join(key.lower().split()): row[key] for key in row} for row in table]
            columns = dict.fromkeys(column for row in table for column in row)
            for number, row in (x for x in enumerate(table, 1) if any(x[1].values())):
                place = f"{file}, row {number} (with the columns {', '.join(row)})"
                new = convert(row := columns | row, sides, processor, plain)
                if not (plain or "text" in new) and (x := re.search(control, repr(new))):
                    raise ValueError(f"its text holds the control token {x[0]}")
                more(row, new)
                if "column1" in row or any(row[x] for x in row if re.fullmatch(LOST, x)):
                    raise ValueError("it has a cell too many, or images, which only DPO reads")
                if len(new.get("prompt_ids", []) + new.get("completion_ids", [])) >= limit:
                    notes[f"are left out, since they do not fit in {limit} tokens"] += 1
                elif str(row.get("label")).lower() == "false":
                    notes["are left out, since their label is false"] += 1
                else:
                    rows.append(new)
                    notes.update(f"have the unused column {column}" for column in row)
        except Exception as error:
            sys.exit(f"Cannot read {place}: {error} ({type(error).__name__})")
    print(*(f"{count} rows {note}." for note, count in notes.items()), sep="\n")
    return {"processing_class": processor, **split(rows or sys.exit("No rows."), flags.eval_size)}


def split(rows: list[Row], size: int) -> Row:
    """Hold out whole prompts, in the order of their hashes, so that every script takes the same."""
    # A spare row with other keys makes each message JSON, and Python's parser keeps its 0.3 exact.
    spare = {x: [{"": 0}] for x in ("prompt", *PAIR, *REPLY) if isinstance(rows[0].get(x), list)}
    vars(datasets.utils.json.pd.io.json).update(ujson_loads=json.loads, ujson_dumps=json.dumps)
    keys, both = [], datasets.Dataset.from_list([*rows, rows[0] | spare], on_mixed_types="use_json")
    for row in rows:
        if not isinstance(said := row.get("prompt") or row["text"], str):
            said = next((turn["content"] for turn in said if turn["role"] == "user"), said)
        keys.append(hashlib.sha256(f"{said}{row.get('images') or ''}".encode()).digest())
    first_kept = sorted(keys)[min(size, len(rows) // 5)]
    train, test = ([i for i, x in enumerate(keys) if (x < first_kept) == out] for out in (0, 1))
    return {"train_dataset": both.select(train), "eval_dataset": both.select(test) or None}
