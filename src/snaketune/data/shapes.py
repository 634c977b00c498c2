"""Brings a row into one of five shapes: messages, text, prompt, preference or labelled."""

import re
from typing import Any

from snaketune.data.columns import INSTRUCTIONS, ColumnLayout
from snaketune.data.conversations.parts import text_in
from snaketune.data.conversations.providers import with_usual_columns
from snaketune.data.conversations.reader import is_conversation, read_conversation
from snaketune.data.json_values import structured, text_of
from snaketune.data.messages import Message, is_trained, messages_of
from snaketune.data.records import Row, fold
from snaketune.data.template_kwargs import beside_messages
from snaketune.data.tools.calls import read_calls
from snaketune.data.tools.schemas import read_tools
from snaketune.errors import BadRow

CONTENT = ("messages", "text", "prompt", "chosen", "rejected", "completion", "label", "tools")
VERDICTS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad"), False),
}
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def shape_of(row: Row) -> str:
    for key, shape in (("messages", "messages"), ("text", "text"), ("chosen", "preference"), ("label", "labelled")):
        if key in row:
            return shape
    return "prompt"


def uses_tools(row: Row) -> bool:
    return bool(row.get("tools")) or any(m["role"] == "tool" or "tool_calls" in m for m in messages_of(row))


def as_conversation(row: Row, side: str = "chosen") -> Row:
    """A pair or a labelled reply as `messages`, with that one reply trained."""
    key = side if "chosen" in row else "completion"
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in row["prompt"]]
    return {"messages": context + row[key]} | beside_messages(row)


def reshape(row: Row, layout: ColumnLayout) -> Row:
    """Columns that are no part of the shape are kept; one with a part's name gets `source_` in front."""
    row = with_usual_columns(row, layout.columns.values())
    parts = layout.parts(tuple(row))
    shaped = _shaped({part: row[column] for part, column in parts.items()}, parts)
    used = parts.values()
    return shaped | {f"source_{k}" if k in CONTENT else k: value for k, value in row.items() if k not in used}


def _shaped(values: dict[str, Any], fields: dict[str, str]) -> Row:
    if "text" in values:
        if not (text := text_of(values["text"], fields["text"])).strip():
            raise BadRow("the text is empty", fields["text"])
        return {"text": text}
    if isinstance(prompt := values.get("prompt"), dict) and prompt.get("tools") and not values.get("tools"):
        # OpenAI's preference files keep the tools inside the prompt.
        values = values | {"prompt": prompt | {"tools": None}, "tools": prompt["tools"]}
    if turns := _transcript(prompt):
        said = {
            part: values[part] for part in ("completion", "chosen", "rejected") if isinstance(values.get(part), str)
        }
        values = values | {part: text.removeprefix(" ") for part, text in said.items()}
    context = _context(values, fields, turns)
    if "rejected" in values and "chosen" not in values:  # ms-swift's pairs: the messages end with the chosen reply
        start = max((index + 1 for index, message in enumerate(context) if message["role"] == "user"), default=0)
        if start == len(context):
            raise BadRow("there is no reply to train on", fields["messages"])
        rejected = _turns(values["rejected"], "assistant", fields["rejected"])
        if any(message["role"] == "user" for message in rejected):  # it repeats the prompt, perhaps without `system`
            start = int(context[0]["role"] == "system" != rejected[0]["role"])
        sides = {"chosen": context[start:], "rejected": rejected}
        row = _pair(context[:start], values | sides, fields | {"chosen": fields["messages"]})
    elif "chosen" in values:
        row = _pair(context, values, fields)
    else:
        if answered := bool(values.keys() & {"completion", "tool_calls"}):
            earlier = [message | {"weight": 0} if message["role"] == "assistant" else message for message in context]
            context = earlier + _reply(values, fields)
        if thought := text_of(values.get("reasoning"), fields.get("reasoning", "")).strip():
            _add_reasoning(context, thought, fields["reasoning"])
        if not answered and "messages" not in values:
            row = {"prompt": context}
        elif not any(map(is_trained, context)):
            field = fields.get("completion") or fields["messages"]
            is_prompt = not answered and context[-1:] and context[-1]["role"] == "user"
            fix = f"if the rows are prompts for rewards, write  columns: {{prompt: {field}}}" if is_prompt else ""
            raise BadRow("there is no reply to train on", field, fix)
        elif "label" in values:
            if (verdict := VERDICTS.get(str(values["label"]).strip().lower())) is None:
                fix = "if it is not a verdict on the reply, name the columns to use in `columns:`"
                raise BadRow("should be true or false", fields["label"], fix)
            row = {"prompt": _unweighted(context[:-1]), "completion": context[-1:], "label": verdict}
        else:
            row = {"messages": context}
    if system := text_in(values.get("system"), fields.get("system", "")):
        opening = row.get("messages") or row["prompt"]
        if opening[0]["role"] != "system":
            opening.insert(0, {"role": "system", "content": system})
        elif fold(fields["system"]) == INSTRUCTIONS and system not in opening[0]["content"]:
            opening[0]["content"] = f"{system}\n\n{opening[0]['content']}"  # Responses shows the model both
        elif fold(fields["system"]) != INSTRUCTIONS and opening[0]["content"] != system:
            raise BadRow("the messages have a different system message", fields["system"], "keep one")
    if tools := read_tools(values.get("tools"), fields.get("tools", "tools")):
        row["tools"] = tools
    return row


def _reply(values: dict[str, Any], fields: dict[str, str]) -> list[Message]:
    given, said = values.get("tool_calls"), values.get("completion")
    if not given and values.get("tools") and isinstance(said, list) and said and not is_conversation(said):
        given, said, fields = said, None, fields | {"tool_calls": fields["completion"]}
    calls = read_calls(given.strip() if isinstance(given, str) else given, fields.get("tool_calls", ""))
    if calls and not is_conversation(said):
        return [{"role": "assistant", "content": text_of(said, fields.get("completion", "")), "tool_calls": calls}]
    if calls:
        raise BadRow("the reply is a list of messages, which carry their own calls", fields["tool_calls"], "keep one")
    return _turns(said, "assistant", fields.get("completion") or fields["tool_calls"])


def _add_reasoning(messages: list[Message], thought: str, field: str) -> None:
    """To the last reply. A column may keep the tags that it was written between."""
    thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
    reply = next(filter(is_trained, reversed(messages)), None)
    if reply is None or not thought:
        return
    own = reply.get("reasoning_content") or reply["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    if not own.strip():
        reply["reasoning_content"] = thought
    elif own.strip() != thought:
        raise BadRow("the reply has other reasoning of its own", field, "keep one")


def _unweighted(messages: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]


def _turns(value: Any, role: str, field: str) -> list[Message]:
    if is_conversation(value):
        return read_conversation(value, field)
    if not (text := text_of(value, field)).strip():
        raise BadRow(f"the {'reply' if role == 'assistant' else 'prompt'} is empty", field)
    return [{"role": role, "content": text}]


def _transcript(prompt: Any) -> list[Message]:
    """Read a prompt that is a `Human: ... Assistant:` transcript as its turns.

    One that ends with the assistant's words waits for no reply. It is a text to work on, and gives no turns.
    """
    if not isinstance(prompt, str) or not prompt[:20].lstrip().startswith("Human:"):
        return []
    gap = "\n\n" if "\n\nAssistant:" in prompt else "\n"
    pieces = re.split(f"{gap}(Human|Assistant): ?", gap + prompt.strip())
    roles, texts = ["user" if name == "Human" else "assistant" for name in pieces[1::2]], pieces[2::2]
    if "assistant" not in roles:
        return []
    if roles[-1] == "assistant" and not texts[-1]:
        roles, texts = roles[:-1], texts[:-1]
    if roles[-1] != "user" or not all(map(str.strip, texts)):
        return []
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def _context(values: dict[str, Any], fields: dict[str, str], turns: list[Message]) -> list[Message]:
    """Return what comes before the reply. `turns` are the prompt's, if it is a transcript."""
    if "messages" in values:
        return read_conversation(values["messages"], fields["messages"])
    if "prompt" not in values:
        return []
    prompt = turns[-1]["content"] if turns else values["prompt"]
    extras = [(values.get("input"), fields.get("input", ""))]
    passages = values.get("context")
    extras += [(each, fields.get("context", "")) for each in (passages if isinstance(passages, list) else [passages])]
    if any(texts := [text_of(*extra) for extra in extras]):
        prompt = "\n\n".join(filter(None, (text_of(prompt, fields["prompt"]), *texts)))
    history = structured(values.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadRow("should be a list of [prompt, reply] pairs", fields["history"])
    earlier = [
        message
        for asked, answered in history
        for message in _turns(asked, "user", "history") + _turns(answered, "assistant", "history")
    ]
    return earlier + turns[:-1] + _turns(prompt, "user", fields["prompt"])


def _pair(context: list[Message], values: dict[str, Any], fields: dict[str, str]) -> Row:
    def side(part: str) -> list[Message]:
        value = values[part]
        if isinstance(value, str) and TRANSCRIPT_TURN.match(value):
            pieces = TRANSCRIPT_TURN.split(value)
            value = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
        return _turns(value, "assistant", fields[part])

    chosen, rejected = side("chosen"), side("rejected")
    if chosen == rejected:
        raise BadRow("the chosen and the rejected reply are the same", fields["chosen"])
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if any(message["role"] == "user" for message in chosen[:shared]):
        opening = [message for message in context if message["role"] == "system" and chosen[0]["role"] != "system"]
        context = opening + chosen[:shared]  # each side repeats the prompt
    else:
        context = context + chosen[:shared]
    if not context or chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise BadRow("the chosen and the rejected reply do not follow one prompt", fields["chosen"])
    return {"prompt": context, "chosen": chosen[shared:], "rejected": rejected[shared:]}
