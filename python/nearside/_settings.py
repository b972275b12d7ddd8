"""The arguments of a `Proxy`: as the program takes them, and as a person may be shown them."""

from __future__ import annotations

import json
from collections.abc import Mapping

# No setting in these sections is a secret. The value of any other is hidden, so a new secret needs no change here.
_PLAIN_SECTIONS = "cache.", "freshness.", "log.", "prefetch."
_FLAGS_OF_THE_STORE = "--upstream=", "--endpoint=", "--config="


class Settings:
    def __init__(self, dotted: Mapping[str, object], keywords: Mapping[str, object], environment: bool) -> None:
        dotted = {name: value for name, value in dotted.items() if value is not None}
        keywords = {name: value for name, value in sorted(keywords.items()) if value is not None and value is not False}
        self.flags = [flag for name, value in keywords.items() for flag in _flags(name, value)]
        self.variables = {variable(name): _text(value) for name, value in dotted.items()}
        self.sets_environment = environment
        self.is_snapshot = "snapshot" in keywords
        self.config_files = _items(keywords.get("config"))
        self.flags_of_the_store = [flag for flag in self.flags if flag.startswith(_FLAGS_OF_THE_STORE)]

        entries = [
            f"{name!r}: {_shown(value) if name.startswith(_PLAIN_SECTIONS) else '...'}"
            for name, value in dotted.items()
        ]
        self._shown = ["{" + ", ".join(entries) + "}"] if entries else []
        self._shown += ["environment=True"] if environment else []
        self._shown += [f"{name}={_shown(value)}" for name, value in keywords.items()]

    def as_python(self) -> str:
        """The call that gives these settings, with `...` in place of each value that could be a secret."""
        return _call(self._shown)

    def as_python_with_snapshot(self) -> str:
        """A snapshot takes the place of the ages, and `run` refuses the two together."""
        kept = [each for each in self._shown if not each.startswith(("max_age=", "list_max_age="))]
        return _call([*kept, "snapshot=True"])


def _call(arguments: list[str]) -> str:
    return f"nearside.Proxy({', '.join(arguments)})"


def variable(setting: str) -> str:
    if "." not in setting:
        raise ValueError(f"{setting!r} is no setting: expected SECTION.KEY, such as 'freshness.max_age'")
    return "NEARSIDE_" + setting.upper().replace(".", "__")


def _flags(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    return [flag] if value is True else [f"{flag}={each}" for each in _items(value)]


def _items(value: object) -> list[str]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [_text(each) for each in values if each is not None]


def _text(value: object) -> str:
    if value is ...:
        raise ValueError("`...` stands for a value that was hidden: put that value in its place")
    if isinstance(value, (list, tuple)):
        return json.dumps(_items(value), ensure_ascii=False)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _shown(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_shown, value)) + "]"
    if value is None or isinstance(value, (bool, int, float)):
        return repr(value)
    text = str(value)
    # A URL may carry a password or a signature.
    return "..." if "://" in text and ("@" in text or "?" in text) else repr(text)
