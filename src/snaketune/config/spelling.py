"""Values as people write them in a config."""

import json
import re
from typing import Any


def spell(value: Any) -> str:
    """2e-4, not 0.0002."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.9e}")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
