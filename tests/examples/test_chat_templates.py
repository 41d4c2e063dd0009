"""Every chat template that TRL ships, on a base model whose EOS no template knows by name."""

import itertools
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

from plumbing.chat import Chat
from plumbing.samples import BadRow, Sample

from .test_tokens import CALL, TOOLS, bot, encoder_for, turn, user

TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
}
MARKER = r"<[|｜][^\s<>'\"]+>|<\w+\|>|</?think>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]"
PARTS_ONLY = "idefics[23]|llava_next|smolvlm"  # these take only a processor's lists of parts
WITHOUT_TOOLS = (
    "cohere.*|deepseek_r1.*|deepseekv3_v3|gemma3?|gemma4_v6|idefics.|lfm2(_v3)?|llama3(_1_v2)?"
    "|llava_next|mistral(_v.)?|olmo3_think.*|phi.*|qwen2(_base|_5_vl)?|smol.*"
)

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


def check(encoder, owner, row):
    tokenizer, sample = encoder.tokenizer, encoder.encode(row)
    prompt = row.prompt if owner is tokenizer else trl.prepare_multimodal_messages(row.prompt)
    options = {"tools": row.tools, "add_generation_prompt": True, "tokenize": False}
    start = tokenizer.encode(owner.apply_chat_template(prompt, **options))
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
    if sample.learned:
        assert tokenizer.decode(sample.completion_ids).count("givenT") == 1


def expected_refusal(name, kind):
    """The cause, from what the template is known to lack."""
    name = name.removesuffix("_training")
    if kind == "history" and name in ("gemma", "mistral_v3"):
        return "System role not supported|roles must alternate"
    if kind == "tool" and re.fullmatch(WITHOUT_TOOLS, name):
        return "drops the tool calls|content must be non-empty"
    return None


@pytest.mark.filterwarnings("ignore:the chat template drops")
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_right_or_refused(folder, name):
    (folder / "chat_template.jinja").write_text(TEMPLATES[name], encoding="utf-8")
    encoder = encoder_for(str(folder), max_prompt_tokens=9999, max_completion_tokens=999)
    owner = encoder.tokenizer
    if re.fullmatch(PARTS_ONLY, name.removesuffix("_training")):
        pixels = transformers.Idefics3ImageProcessorPil()
        owner = transformers.Idefics3Processor(pixels, owner, chat_template=TEMPLATES[name])
        with pytest.raises(BadRow, match="chat template"):
            encoder.encode(ROWS["reply"])
        encoder.chat = Chat(owner, encoder.stop_ids)
        encoder.stop_ids = encoder.chat.stop_ids
    for kind, row in ROWS.items():
        if cause := expected_refusal(name, kind):
            with pytest.raises(BadRow, match=cause):
                encoder.encode(row)
        else:
            check(encoder, owner, row)
