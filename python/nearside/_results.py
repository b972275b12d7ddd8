"""What a `Proxy` returns: plain dicts and strings to a program, with one addition each."""

from __future__ import annotations

from typing import Any


class Text(str):
    """A notebook or a REPL shows it as `print` would."""

    def __repr__(self) -> str:
        return str(self)


class Answer(dict[str, Any]):
    """The program's JSON, which is shown as the program's text. `dict(answer)` shows the data."""

    text = ""

    def __repr__(self) -> str:
        return self.text


class Options(dict[str, str]):
    """A client's options, which count as a reference to their proxy."""

    ticket: object = None

    def __reduce__(self) -> tuple[type, tuple[dict[str, str]]]:
        """A worker or a copy gets a plain dict."""
        return dict, (dict(self),)
