"""Every chat template that TRL ships, on a base model whose EOS no template knows by name."""

import itertools
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

from plumbing.samples import BadRow, Sample

from .test_tokens import CALL, TOOLS, bot, encoder_for, turn, user

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
}
MARKER = r"<[|｜][^\s<>'\"]+>|<\w+\|>|</?think>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]"

# What the assistant says begins with "own", and what it is given with "given".
ASKED = [user("givenA")]
ROWS = {
    "reply": Sample(ASKED, [bot("ownA")]),
    "history": Sample(
        [turn("system", "givenS"), user("givenA"), bot("givenB"), user("givenC")], [bot("ownA")]
    ),
    "thought": Sample(ASKED, [bot("<think>\nownA\n</think>\n\nownB")]),
    "tool": Sample(
        ASKED, [CALL, turn("tool", "givenT", tool_call_id="call12345"), bot("ownB")], tools=TOOLS
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Bytes, the templates' markers, and one merge that can span the end of a prompt."""
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [("Ċ", "Ċ")])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(MARKER, "\n".join(TEMPLATES.values())))))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )
    path = tmp_path_factory.mktemp("templates")
    tokenizer.save_pretrained(path)
    return path


def check(encoder, row):
    tokenizer, sample = encoder.tokenizer, encoder.encode(row)
    options = {"tools": row.tools, "return_dict": False}
    start = tokenizer.apply_chat_template(row.prompt, add_generation_prompt=True, **options)
    assert sample.prompt_ids == encoder.encode_prompt(row).prompt_ids == start

    learned = sample.learned or [True] * len(sample.completion_ids)
    runs = itertools.groupby(zip(sample.completion_ids, learned, strict=True), lambda x: x[1])
    spans = [[token for token, _ in run] for own, run in runs if own]
    replies = [said for said in row.completion if said["role"] == "assistant"]
    for span, reply in zip(spans, replies, strict=True):
        text = tokenizer.decode(span)
        assert set(re.findall("own[A-Z]", text)) == set(re.findall("own[A-Z]", str(reply)))
        assert "given" not in text
        assert not re.search(r"<think>\s*<think>", tokenizer.decode(start + span))
        assert span[-1] in encoder.stop_ids
        first = next(i for i, token in enumerate(span) if token in encoder.stop_ids)
        assert "own" not in tokenizer.decode(span[first:])
    return sample


@pytest.mark.filterwarnings("ignore:the chat template drops")
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_right_or_refused(folder, name):
    (folder / "chat_template.jinja").write_text(TEMPLATES[name], encoding="utf-8")
    encoder = encoder_for(str(folder), max_prompt_tokens=9999, max_completion_tokens=999)
    for kind, row in ROWS.items():
        try:
            check(encoder, row)
        except BadRow as error:
            assert "chat template" in str(error)
