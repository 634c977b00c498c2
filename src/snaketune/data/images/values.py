"""Reads what stands for an image in a row: a path, bytes, base64 or a data URI."""

import base64
import binascii
import re
from typing import Any

from snaketune.data.json_values import structured
from snaketune.data.tracked_keys import TrackedKeys, is_empty
from snaketune.data.unread_keys import settle
from snaketune.errors import BadRow

BASE64 = re.compile(r"(iVBOR|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A|AAAA)[A-Za-z0-9+/=_\s-]{30,}")
"""How each format that is read begins. A path has a dot or is short."""
DATA_URI = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
URL = re.compile(r"(?!file:)[a-z][a-z0-9+]{1,10}://", re.IGNORECASE)
NOTHING = ("", "[]", "none", "null", "true", "false")
HOLDERS = ("bytes", "data", "base64", "image", "image_url", "inline_data", "source", "url", "path", "value")
HARMLESS = ("type", "source_type", "mime_type", "media_type", "format", "detail", "width", "height", "index")


def holds_any(value: Any) -> bool:
    """Tell an image's name or bytes from nothing, and from a mark that there is one."""
    if isinstance(value, str):
        return len(value) > 100 or value.strip().lower() not in NOTHING
    return not is_empty(value) and not isinstance(value, bool)


def listed(value: Any, field: str) -> list[Any]:
    """Return the images of a column, which may hold one, a list, or that list's JSON."""
    if isinstance(value, str) and re.match(r"\s*\[\s*['\"{]", value):
        value = structured(value, field)
    return [unwrapped(each, field) for each in (value if isinstance(value, list) else [value]) if holds_any(each)]


def take_image(keys: TrackedKeys) -> Any:
    """Take the image of a content part or another object, in any provider's spelling. None for a placeholder."""
    keys.pass_over(*HARMLESS)
    if not str(kind := keys.peek("mime_type") or keys.peek("media_type") or "image/").startswith("image/"):
        raise BadRow("a content part is neither text nor an image", keys.path, f"it is {kind!r:.40}")
    found = keys.take(*HOLDERS)
    if isinstance(found, bytes):
        keys.take("path")  # Arrow keeps the name of the file that they came from
    if isinstance(found, dict):
        return take_image(keys.open(found, keys.path))
    return found if holds_any(found) else None


def unwrapped(value: Any, field: str) -> Any:
    """Return what an object such as `{bytes: ..., path: ...}` holds. Any other value is itself."""
    if not isinstance(value, dict):
        return value
    found = take_image(keys := TrackedKeys(value, field))
    settle(keys, "" if found else "bytes")
    return found


def inline_bytes(value: Any, field: str) -> bytes | None:
    """Return the bytes that a value holds itself, or None if it is a path."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow("an image should be a path, bytes, base64 or a data URI", field, f"not {value!r:.40}")
    if URL.match(value := value.strip()):
        fix = "download the images first, as with `wget -i urls.txt -P images`, and give each one's path"
        raise BadRow("an image is a URL, which is not fetched", field, fix)
    if not (start := DATA_URI.match(value)) and not BASE64.fullmatch(value):
        return None
    text = "".join(value[start.end() if start else 0 :].split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise BadRow("the image's base64 is broken", field) from None
