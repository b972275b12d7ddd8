"""IPython keeps the last value of every cell, which would keep an outdated proxy running for good."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

_NAME_OF_AN_OUTPUT = re.compile(r"_{1,3}|_\d+")


def replace_outputs(stand_in: Callable[[object], object]) -> None:
    """Puts `stand_in(value)` in place of each value in `Out`, `_`, `_7` and so on. The user's own names are left alone."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython() if get_ipython else None
    if shell is None:
        return
    # IPython stops updating `_` unless all its copies are one object, so each value gets one stand-in.
    stand_ins: dict[int, object] = {}
    for names in shell.user_ns.get("_oh", {}), shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook):
        for name, value in list(names.items()):
            if isinstance(name, int) or _NAME_OF_AN_OUTPUT.fullmatch(name):
                replacement = stand_ins.setdefault(id(value), stand_in(value))
                if replacement is not value:
                    names[name] = replacement
