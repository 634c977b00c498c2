"""A short conversation with a tool call."""


def conversation(number):
    call = {"function": {"name": ("find", "open")[number % 2], "arguments": {"id": number}}}
    said = [("user", f"red {number}"), ("assistant", ""), ("tool", "blue"), ("assistant", f"It is blue, {number}.")]
    messages = [{"role": role, "content": text} | ({} if text else {"tool_calls": [call]}) for role, text in said]
    return {"messages": messages, "tools": [{"name": "find"}, {"name": "open"}]}
