"""One conversation as each provider's API or SDK writes it.

It has a system message, a reply that is not to be trained, reasoning, two parallel calls, and their results in the
other order. Only OpenAI chat and ms-swift have a key for a reply that is not trained; the others borrow `weight`.
"""

import json

SYSTEM, OPENING, RUDE, ASKED = "You run a store.", "Hello?", "Go away.", "How many B2, and what does K9 cost?"
THOUGHT, ASIDE, ANSWER = "Two look-ups.", "Checking.", "Forty, and three euros."
CALLS = [("c1", "stock", {"part": "B2"}, "40"), ("c2", "price", {"part": "K9"}, "3 euros")]
RESULTS = CALLS[::-1]
NAMES = {"stock": "Counts a part.", "price": "Prices a part."}


def parameters(spell=str):
    part = {"type": spell("string"), "description": "Its number."}
    return {"type": spell("object"), "properties": {"part": part}, "required": ["part"]}


def functions(key="parameters", schema=parameters):
    return [{"name": name, "description": text, key: schema()} for name, text in NAMES.items()]


def chat_tools():
    return [{"type": "function", "function": each} for each in functions()]


def chat_calls():
    return [
        {"id": mark, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for mark, name, given, _ in CALLS
    ]


def said(role, content, **more):
    return {"role": role, "content": content} | more


def openai_chat():
    messages = [
        said("system", SYSTEM),
        said("user", OPENING),
        said("assistant", RUDE, weight=0),
        said("user", [{"type": "text", "text": ASKED}]),
        said("assistant", ASIDE, reasoning_content=THOUGHT, tool_calls=chat_calls(), refusal=None, annotations=[]),
        *(said("tool", text, tool_call_id=mark) for mark, _, _, text in RESULTS),
        said("assistant", ANSWER, metadata={"id": "m1"}, usage={"prompt_tokens_details": {"cached_tokens": 0}}),
    ]
    messages[4]["reasoning_details"] = [{"type": "reasoning.text", "text": THOUGHT, "format": "unknown", "index": 0}]
    messages[4]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    return {"messages": messages, "tools": chat_tools(), "parallel_tool_calls": True}


def openai_responses():
    def reply(text, **more):
        parts = [{"type": "output_text", "text": text, "annotations": [{"type": "url_citation", "title": "Parts"}]}]
        return said("assistant", parts, type="message", id="msg_1", status="completed", **more)

    items = [
        said("user", OPENING),
        reply(RUDE, weight=0),
        said("user", [{"type": "input_text", "text": ASKED}], type="message"),
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        reply(ASIDE, phase="commentary"),
        *(
            {"type": "function_call", "id": f"fc_{mark}", "call_id": mark, "name": name, "arguments": json.dumps(given)}
            for mark, name, given, _ in CALLS
        ),
        *({"type": "function_call_output", "id": "o", "call_id": mark, "output": text} for mark, _, _, text in RESULTS),
        reply(ANSWER),
    ]
    tools = [{"type": "function"} | each | {"strict": True} for each in functions()]
    return {"instructions": SYSTEM, "input": items, "tools": tools}


def anthropic():
    uses = [{"type": "tool_use", "id": mark, "name": name, "input": dict(given)} for mark, name, given, _ in CALLS]
    results = [
        {"type": "tool_result", "tool_use_id": mark, "content": [{"type": "text", "text": text}], "is_error": False}
        for mark, _, _, text in RESULTS
    ]
    thinking = {"type": "thinking", "thinking": THOUGHT, "signature": "c2ln"}
    messages = [
        said("user", OPENING),
        said("assistant", RUDE, weight=0),
        said("user", [{"type": "text", "text": ASKED}]),
        said("assistant", [thinking, {"type": "text", "text": ASIDE}, *uses]),
        said("user", results),
        said("assistant", [{"type": "text", "text": ANSWER}]),
    ]
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    return {"system": system, "messages": messages, "tools": functions("input_schema")}


def gemini(ids=True, spell=str):
    def turn(role, *parts, **more):
        return {"role": role, "parts": list(parts)} | more

    def marked(mark):
        return {"id": mark} if ids else {}

    calls = [
        {spell("functionCall"): marked(mark) | {"name": name, "args": dict(given)}} for mark, name, given, _ in CALLS
    ]
    calls[0][spell("thoughtSignature")] = "c2ln"
    results = [
        {spell("functionResponse"): marked(mark) | {"name": name, "response": {"output": text}}}
        for mark, name, _, text in RESULTS
    ]
    contents = [
        turn("user", {"text": OPENING}),
        turn("model", {"text": RUDE}, weight=0),
        turn("user", {"text": ASKED}),
        turn("model", {"text": THOUGHT, "thought": True}, {"text": ASIDE}, *calls),
        turn("user", *results),
        turn("model", {"text": ANSWER}),
    ]
    tools = [{spell("functionDeclarations"): functions(schema=lambda: parameters(str.upper))}]
    return {spell("systemInstruction"): turn("system", {"text": SYSTEM}), "contents": contents, "tools": tools}


def vertex():
    return gemini(ids=False, spell=lambda name: "".join(f"_{c.lower()}" if c.isupper() else c for c in name))


def bedrock():
    uses = [{"toolUse": {"toolUseId": mark, "name": name, "input": dict(given)}} for mark, name, given, _ in CALLS]
    results = [
        {"toolResult": {"toolUseId": mark, "content": [{"text": text}], "status": "success"}}
        for mark, _, _, text in RESULTS
    ]
    thinking = {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "c2ln"}}}
    messages = [
        said("user", [{"text": OPENING}]),
        said("assistant", [{"text": RUDE}], weight=0),
        said("user", [{"text": ASKED}]),
        said("assistant", [thinking, {"text": ASIDE}, *uses]),
        said("user", results),
        said("assistant", [{"text": ANSWER}]),
    ]
    tools = [{"toolSpec": each} for each in functions("inputSchema", lambda: {"json": parameters()})]
    return {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "messages": messages,
        "toolConfig": {"tools": tools, "toolChoice": {"tool": {"name": "stock"}}},
    }


def langchain(wrap=lambda kind, fields: {"type": kind, "data": fields | {"type": kind}}):
    def message(kind, content, **more):
        return wrap(kind, {"content": content, "additional_kwargs": {}, "name": None, "id": "lc_1"} | more)

    calls = [{"name": name, "args": dict(given), "id": mark, "type": "tool_call"} for mark, name, given, _ in CALLS]
    providers = {"reasoning_content": THOUGHT, "tool_calls": chat_calls()}
    messages = [
        message("system", SYSTEM),
        message("human", OPENING),
        message("ai", RUDE, weight=0),
        message("human", ASKED),
        message("ai", ASIDE, tool_calls=calls, invalid_tool_calls=[], additional_kwargs=providers),
        *(message("tool", text, tool_call_id=mark, status="success") for mark, _, _, text in RESULTS),
        message("ai", ANSWER, response_metadata={"model_name": "m", "finish_reason": "stop"}),
    ]
    return {"messages": messages, "tools": chat_tools()}


def langchain_flat():
    return langchain(lambda kind, fields: fields | {"type": kind})


def langchain_serialized():
    def wrap(kind, fields):
        path = ["langchain", "schema", "messages", f"{'AI' if kind == 'ai' else kind.title()}Message"]
        return {"lc": 1, "type": "constructor", "id": path, "kwargs": fields | {"type": kind}}

    return langchain(wrap)


def ms_swift():
    """Its results have neither id nor name, so they can only stand in the order of the calls."""
    messages = [
        said("system", SYSTEM),
        said("user", OPENING),
        said("assistant", RUDE, loss=False),
        said("user", ASKED),
        said("assistant", f"<think>\n{THOUGHT}\n</think>\n\n{ASIDE}"),
        *(said("tool_call", json.dumps({"name": name, "arguments": given})) for _, name, given, _ in CALLS),
        *(said("tool_response", text) for *_, text in CALLS),
        said("assistant", ANSWER, loss=True),
    ]
    return {"messages": messages, "tools": json.dumps(chat_tools())}


FORMS = {
    form.__name__: form
    for form in (
        *(openai_chat, openai_responses, anthropic, gemini, vertex, bedrock),
        *(langchain, langchain_flat, langchain_serialized, ms_swift),
    )
}
