"""A chat template: the prompt that a model is sampled from, and what it should write after it."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jinja2
from trl import chat_template_utils as templates

from .images import as_parts
from .samples import BadRow, Messages

Tools = list[dict[str, Any]] | None

# For conversations given to a model that has no chat template of its own.
_FALLBACK = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
_PROBE = "fastalignprobe"  # stands in for a text, to see what a template writes around it
_ASKED = {"role": "user", "content": _PROBE}


class Chat:
    """The template of `owner`, which is a tokenizer or a vision-language model's processor.

    Prompts are always in the model's own template. TRL's training version of it writes the replies
    that call tools, that have several turns, or that the model's own would leave open.
    """

    def __init__(self, owner: Any, stop_ids: list[int]) -> None:
        self.owner, self.tokenizer = owner, getattr(owner, "tokenizer", owner)
        self.own = self.training = None if owner.chat_template else _FALLBACK
        if isinstance(owner.chat_template, str):
            with contextlib.suppress(ValueError):
                self.training = templates.get_training_chat_template(
                    owner, require_prefix_preservation=False
                )
        self.header, self.ends_turns, found = "", False, set(stop_ids)
        with contextlib.suppress(BadRow, jinja2.TemplateError, TypeError):
            self.header, _, cue = self.render([_ASKED], None, self.own, True).partition(_PROBE)
            own, other = (self._end(template, cue) for template in (self.own, self.training))
            self.ends_turns = bool(own)
            found.update(own, other)
            if other:
                found.update(self._end_of_call())
        self.stop_ids = sorted(found)
        self.stops = [self.tokenizer.decode(i) for i in self.stop_ids if i < len(self.tokenizer)]

    def _end(self, template: str | None, cue: str) -> list[int]:
        """The token that ends a reply, if there is one. `cue` is what follows the user's text."""
        end = templates.get_chat_template_end_of_turn_token_id(self.owner, template)
        if end is not None and cue.rstrip().endswith(self.tokenizer.decode(end)):
            # This template always opens another turn. What ends the user's ends the reply.
            return self.tokenizer.encode(cue, add_special_tokens=False)[:1]
        return [] if end is None else [end]

    def _end_of_call(self) -> set[int]:
        """Some templates hand over to a tool with another token."""
        function = {"name": "probetool", "arguments": {}}
        call = {"type": "function", "id": "123456789", "function": function}
        turns: Messages = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = self.render(turns, None, self.training, False).rstrip()
        last = self.tokenizer.encode(text, add_special_tokens=False)[-1]
        return {last} & set(self.tokenizer.added_tokens_decoder) if "probetool" in text else set()

    def render(self, turns: Messages, tools: Tools, template: str | None, reply: bool) -> str:
        """With `reply`, the text ends where the assistant is to go on."""
        try:
            text: str = self.owner.apply_chat_template(
                turns if self.owner is self.tokenizer else as_parts(turns),
                tools=tools or None,
                chat_template=template,
                add_generation_prompt=reply,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise BadRow(f"the model's chat template rejects it: {error}") from None
        return text

    def prompt(self, turns: Messages, tools: Tools) -> str:
        text = self.render(turns, tools, self.own, reply=True)
        _warn_unless(text, "the tools", _names(tools))
        _warn_of_lost_turns(text, turns)
        return text

    def whole(self, turns: Messages, tools: Tools) -> str:
        """A reward model's input. A sampled reply may be empty, which some templates reject."""
        last = {**turns[-1], "content": turns[-1]["content"] or _PROBE}
        try:
            return self.render(turns, tools, self.own, reply=False)
        except BadRow:
            return self.render([*turns[:-1], last], tools, self.own, False).replace(_PROBE, "")

    def reply(self, turns: Messages, reply: Messages, tools: Tools) -> Iterator[tuple[str, bool]]:
        """The pieces of text that follow the prompt, and whether the assistant writes each."""
        ordinary = self.ends_turns and len(reply) == 1 and "tool_calls" not in reply[0]
        render = partial(self.render, tools=tools, template=self.own if ordinary else self.training)
        said = ""
        for i in (i for i, turn in enumerate(reply) if turn["role"] == "assistant"):
            opened = render(turns + reply[:i], reply=True)
            if said and not opened.startswith(said):
                raise BadRow("the chat template rewrites a reply's turn once another follows it")
            if said:
                _warn_of_lost_turns(opened, reply[:i])
                yield opened[len(said) :], False
            head, body = _divide(partial(render, reply=False), turns + reply[: i + 1], opened)
            ends = [body.rfind(stop) + len(stop) for stop in self.stops if stop in body]
            body = body[: max(ends)] if ends else body.rstrip()
            if not _holds(body, reply[i]["content"]):
                raise BadRow("the chat template drops the text of the reply")
            if not _holds(body, _names(reply[i].get("tool_calls"))):
                raise BadRow("the chat template drops the tool calls of the reply")
            for field in ("reasoning_content", "thinking"):
                _warn_unless(body, f"a reply's {field}", str(reply[i].get(field) or ""))
            said = head + body
            yield body if ends else body + self.tokenizer.eos_token, True


def _divide(render: Callable[[Messages], str], turns: Messages, opened: str) -> tuple[str, str]:
    """The text of `turns`, divided where the assistant starts to write the last one."""
    closed, content = render(turns), turns[-1]["content"]
    if closed.startswith(opened) and _holds(closed[len(opened) :], content):
        return opened, closed[len(opened) :]
    frame = render([*turns[:-1], {**turns[-1], "content": _PROBE}])
    # Some templates write the conversation otherwise once it has a reply. The assistant's part
    # then starts at its text, or where it closes a thought that the prompt has opened.
    lead = " " if opened.rstrip().endswith("</think>") else r" |</think>\s*"
    bare = re.sub(rf"({lead})\Z", "", frame.partition(_PROBE)[0])
    if not _holds(closed[len(bare) :], content):
        closed = frame.replace(_PROBE, content)
    for head in (opened, opened.rstrip(), bare):
        if closed.startswith(head):
            return head, closed[len(head) :]
    raise BadRow("the chat template writes this reply after another prompt than it samples from")


def _names(functions: Tools) -> str:
    return " ".join(str(f.get("function", f).get("name", "")) for f in functions or ())


def _holds(text: str, said: str) -> bool:
    """Whether the words of `said` are in `text`. A template may trim, escape and set out tags."""
    if said in text:
        return True
    place = 0
    for word in re.findall(r"\w+", re.sub("</?think>", " ", said)):
        if (place := text.find(word, place)) < 0:
            return False
        place += len(word)
    return True


def _warn_unless(text: str, what: str, said: str) -> None:
    if not _holds(text, said):
        warnings.warn(f"the chat template drops {what}, which the model will not see", stacklevel=1)


def _warn_of_lost_turns(text: str, turns: Messages) -> None:
    for turn in turns:
        _warn_unless(text, "tool calls", _names(turn.get("tool_calls")))
        if turn["role"] != "assistant":  # templates drop earlier reasoning on purpose
            _warn_unless(text, f"the text of {turn['role']} turns", turn["content"])
