"""Brings a row into one of five shapes: messages, text, prompt, preference or labelled."""

from typing import Any

from snaketune.data.columns import INSTRUCTIONS, ColumnLayout, Parts
from snaketune.data.conversations import transcripts
from snaketune.data.conversations.parts import text_in
from snaketune.data.conversations.providers import with_usual_columns
from snaketune.data.conversations.reader import is_conversation, read_conversation
from snaketune.data.json_replies import JsonText, with_json_replies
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


def shape_of(row: Row) -> str:
    for key, shape in (("messages", "messages"), ("text", "text"), ("chosen", "preference"), ("label", "labelled")):
        if key in row:
            return shape
    return "prompt"


def uses_tools(row: Row) -> bool:
    """Tell whether a row has a tool's schema, call or result."""
    return bool(row.get("tools")) or any(m["role"] == "tool" or "tool_calls" in m for m in messages_of(row))


def as_conversation(row: Row, side: str = "chosen") -> Row:
    """Return a pair or a labelled reply as `messages`, with that one reply trained."""
    key = side if "chosen" in row else "completion"
    return {"messages": _untrained(row["prompt"]) + row[key]} | beside_messages(row)


def reshape(row: Row, layout: ColumnLayout) -> Row:
    """Rewrite a source's row in its shape.

    Columns that are no part of the shape are kept. One that has a part's name gets `source_` in front.
    """
    row = with_usual_columns(row, layout.columns.values())
    parts = layout.parts(tuple(row))
    values = {part: row[column] for part, column in parts.items()}
    shaped = _shaped(with_json_replies(values, parts, layout.columns), parts)
    used = parts.values()
    return shaped | {f"source_{k}" if k in CONTENT else k: value for k, value in row.items() if k not in used}


def _shaped(values: dict[str, Any], fields: Parts) -> Row:
    """Build the shape from the `values` of a row's parts. `fields` names their columns, for errors."""
    if "text" in values:
        if not (text := text_of(values["text"], fields["text"])).strip():
            raise BadRow("the text is empty", fields["text"])
        return {"text": text}
    if isinstance(prompt := values.get("prompt"), dict) and prompt.get("tools") and not values.get("tools"):
        # OpenAI's preference files keep the tools inside the prompt.
        values = values | {"prompt": prompt | {"tools": None}, "tools": prompt["tools"]}
    if turns := transcripts.prompt_turns(prompt):  # the space after its `Assistant:` is no part of a reply
        replies = [part for part in ("completion", "chosen", "rejected") if isinstance(values.get(part), str)]
        values = values | {part: values[part].removeprefix(" ") for part in replies}
    context = _context(values, fields, turns)
    if "chosen" in values:
        row = _pair(context, values, fields)
    elif "rejected" in values:
        row = _pair_from_conversation(context, values, fields)
    else:
        row = _unpaired(context, values, fields)
    if system := text_in(values.get("system"), fields.get("system", "")):
        _add_system(row.get("messages") or row["prompt"], system, fields["system"])
    if tools := read_tools(values.get("tools"), fields.get("tools", "tools")):
        row["tools"] = tools
    return row


def _unpaired(messages: list[Message], values: dict[str, Any], fields: Parts) -> Row:
    """Build a conversation, a labelled reply or a bare prompt."""
    if answered := bool(values.keys() & {"completion", "tool_calls"}):
        messages = _untrained(messages) + _reply(values, fields)
    if thought := text_of(values.get("reasoning"), fields.get("reasoning", "")).strip():
        _add_reasoning(messages, thought, fields["reasoning"])
    if not answered and "messages" not in values:
        return {"prompt": messages}
    if not any(map(is_trained, messages)):
        field = fields.get("completion") or fields["messages"]
        is_prompt = not answered and messages and messages[-1]["role"] == "user"
        fix = f"if the rows are prompts for rewards, write  columns: {{prompt: {field}}}" if is_prompt else ""
        raise BadRow("there is no reply to train on", field, fix)
    if "label" not in values:
        return {"messages": messages}
    if (verdict := VERDICTS.get(str(values["label"]).strip().lower())) is None:
        fix = "if it is not a verdict on the reply, name the columns to use in `columns:`"
        raise BadRow("should be true or false", fields["label"], fix)
    return {"prompt": _unweighted(messages[:-1]), "completion": messages[-1:], "label": verdict}


def _pair_from_conversation(messages: list[Message], values: dict[str, Any], fields: Parts) -> Row:
    """Build a pair from ms-swift's form, in which the messages end with the chosen reply."""
    start = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    if start == len(messages):
        raise BadRow("there is no reply to train on", fields["messages"])
    rejected = _turns(values["rejected"], "assistant", fields["rejected"])
    if any(message["role"] == "user" for message in rejected):  # it repeats the prompt, perhaps without `system`
        start = int(messages[0]["role"] == "system" != rejected[0]["role"])
    sides = {"chosen": messages[start:], "rejected": rejected}
    return _pair(messages[:start], values | sides, fields | {"chosen": fields["messages"]})


def _add_system(messages: list[Message], system: str, field: str) -> None:
    first = messages[0]
    if first["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif fold(field) == INSTRUCTIONS and system not in first["content"]:
        first["content"] = f"{system}\n\n{first['content']}"  # Responses shows the model both
    elif fold(field) != INSTRUCTIONS and first["content"] != system:
        raise BadRow("the messages have a different system message", field, "keep one")


def _reply(values: dict[str, Any], fields: Parts) -> list[Message]:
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
    """Give the last reply its reasoning. A column may keep the tags that it was written between."""
    thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
    reply = next(filter(is_trained, reversed(messages)), None)
    if reply is None or not thought:
        return
    own = reply.get("reasoning_content") or reply["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    if not own.strip():
        reply["reasoning_content"] = thought
    elif own.strip() != thought:
        raise BadRow("the reply has other reasoning of its own", field, "keep one")


def _untrained(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _unweighted(messages: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]


def _turns(value: Any, role: str, field: str) -> list[Message]:
    if is_conversation(value) and not isinstance(value, JsonText):
        return read_conversation(value, field)
    if not (text := text_of(value, field)).strip():
        raise BadRow(f"the {'reply' if role == 'assistant' else 'prompt'} is empty", field)
    return [{"role": role, "content": text}]


def _context(values: dict[str, Any], fields: Parts, turns: list[Message]) -> list[Message]:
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


def _pair(context: list[Message], values: dict[str, Any], fields: Parts) -> Row:
    """Build a pair. The turns that both sides begin with are moved into the prompt."""

    def side(part: str) -> list[Message]:
        return _turns(transcripts.whole_turns(values[part]) or values[part], "assistant", fields[part])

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
