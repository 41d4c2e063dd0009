"""A chat template: the prompt that a model is sampled from, and what it should write after it."""

import contextlib
import re
import warnings
from collections.abc import Iterator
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


class Chat:
    """The template of `owner`, which is a tokenizer or a vision-language model's processor.

    Prompts are in the model's own template. Replies are in TRL's training version of it, where
    there is one: that keeps their reasoning and ends each turn.
    """

    def __init__(self, owner: Any, stop_ids: list[int]) -> None:
        self.owner, self.tokenizer = owner, getattr(owner, "tokenizer", owner)
        self.own = self.training = None if owner.chat_template else _FALLBACK
        if isinstance(owner.chat_template, str):
            with contextlib.suppress(ValueError):
                self.training = templates.get_training_chat_template(
                    owner, require_prefix_preservation=False
                )
        self.header, end = "", None
        with contextlib.suppress(BadRow, jinja2.TemplateError, TypeError):
            prompt = self.render([{"role": "user", "content": _PROBE}], None, self.own, reply=True)
            self.header, _, cue = prompt.partition(_PROBE)
            end = templates.get_chat_template_end_of_turn_token_id(owner, self.training)
            if end is not None and cue.rstrip().endswith(self.tokenizer.decode(end)):
                # This template always opens another turn. What ends the user's ends the reply.
                end = self.tokenizer.encode(cue, add_special_tokens=False)[0]
        self.stop_ids = sorted({*stop_ids, end} if end is not None else set(stop_ids))
        self.stops = [self.tokenizer.decode(i) for i in self.stop_ids if i < len(self.tokenizer)]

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
        """A reward model's input. A policy may sample an empty reply, which some templates reject."""
        last = {**turns[-1], "content": turns[-1]["content"] or _PROBE}
        try:
            return self.render(turns, tools, self.own, reply=False)
        except BadRow:
            return self.render([*turns[:-1], last], tools, self.own, False).replace(_PROBE, "")

    def reply(self, turns: Messages, reply: Messages, tools: Tools) -> Iterator[tuple[str, bool]]:
        """The pieces of text that follow the prompt, and whether the assistant writes each."""
        said = ""
        for i in (i for i, turn in enumerate(reply) if turn["role"] == "assistant"):
            opened = self.render(turns + reply[:i], tools, self.training, reply=True)
            if said and not opened.startswith(said):
                raise BadRow("the chat template rewrites a reply's turn once another follows it")
            if said:
                _warn_of_lost_turns(opened, reply[:i])
                yield opened[len(said) :], False
            head, body = self._turn(turns + reply[:i], reply[i], tools, opened)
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

    def _turn(
        self, before: Messages, turn: dict[str, Any], tools: Tools, opened: str
    ) -> tuple[str, str]:
        """The conversation up to `turn`, divided where the assistant starts to write it."""
        closed = self.render([*before, turn], tools, self.training, reply=False)
        if closed.startswith(opened) and _holds(closed[len(opened) :], turn["content"]):
            return opened, closed[len(opened) :]
        frame = self.render([*before, {**turn, "content": _PROBE}], tools, self.training, False)
        # Some templates write the conversation otherwise once it has a reply. The assistant's
        # part then starts at its text, or where it closes a thought that the prompt has opened.
        lead = " " if opened.rstrip().endswith("</think>") else r" |</think>\s*"
        bare = re.sub(rf"({lead})\Z", "", frame.partition(_PROBE)[0])
        if not _holds(closed[len(bare) :], turn["content"]):
            closed = frame.replace(_PROBE, turn["content"])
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
