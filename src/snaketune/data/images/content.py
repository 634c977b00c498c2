"""A message's content: a string, or where it has images a list of typed parts, as chat templates take them."""

from collections.abc import Callable, Iterable
from typing import Any

from snaketune.data.messages import MESSAGE_LISTS, Message, messages_of
from snaketune.data.records import Row

Part = dict[str, Any]
PLACEHOLDER = "<image>"
FEATURE = "images"
"""Among the features of a split that has any."""


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(image: Any) -> Part:
    return {"type": "image", "image": image}


def parts_of(message: Message) -> list[Part]:
    return content if isinstance(content := message["content"], list) else [text_part(content)]


def images_in(messages: Iterable[Message]) -> list[Any]:
    """List the messages' images in order, each as often as it occurs."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def images_of(row: Row) -> list[Any]:
    return images_in(messages_of(row))


def as_text(message: Message, image: str = PLACEHOLDER) -> str:
    """Return a message's text, with `image` for each image. A `{}` in that gets the image's name."""
    if not isinstance(content := message["content"], list):
        return content
    parts = (part["text"] if part["type"] == "text" else image.format(part["image"]) for part in content)
    return "\n".join(filter(None, parts))


def with_images(row: Row, replace: Callable[[Any], Any]) -> Row:
    """Return the row with each image replaced, in order."""

    def replaced(message: Message) -> Message:
        if not isinstance(parts := message["content"], list):
            return message
        return message | {"content": [image_part(replace(p["image"])) if p["type"] == "image" else p for p in parts]}

    return row | {key: list(map(replaced, row[key])) for key in MESSAGE_LISTS if isinstance(row.get(key), list)}


def without_images(row: Row) -> Row:
    lists = (key for key in MESSAGE_LISTS if isinstance(row.get(key), list))
    return row | {key: [message | {"content": as_text(message, "")} for message in row[key]] for key in lists}


def appended(message: Message, text: str) -> Message:
    """Return the message with more text at its end."""
    if not isinstance(content := message["content"], list):
        return message | {"content": content + text}
    if content[-1]["type"] == "image":
        return message | {"content": [*content, text_part(text)]}
    return message | {"content": [*content[:-1], text_part(content[-1]["text"] + text)]}
