"""The globs of a WorkflowAccessPolicy, which Dapr reads by the rules of Go's `path.Match`.

They differ from `fnmatch`: `*` and `?` stop at a slash, `[^a]` negates, and a backslash escapes.
"""

import re

_CHARACTER = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(rf"\[(\^?+)((?:{_RANGE.pattern})++)\]|\\.|[^\[\\]", re.DOTALL)


def compile_glob(glob: str) -> re.Pattern[str]:
    """Use the result's `fullmatch`. Raises `ValueError` with a cause and a remedy."""
    between_stars, position = [""], 0
    while position < len(glob):
        if (token := _TOKEN.match(glob, position)) is None:
            raise ValueError(
                f"the {glob[position]} at character {position + 1} is malformed. Write a set like "
                "[a-z] or [^0-9], and put a backslash before a [, ], - or \\ that is only text."
            )
        position = token.end()
        if token[0] == "*":
            between_stars.append("")
        elif token[0] == "?":
            between_stars[-1] += "[^/]"
        elif token[2]:
            between_stars[-1] += _set(token[2], negated=bool(token[1]))
        else:
            between_stars[-1] += re.escape(token[0][-1])
    first, *rest = between_stars
    # Each star but the last takes as little as it can and never goes back, so no name is slow.
    middle = "".join(f"(?>[^/]*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f"[^/]*{rest[-1]}" if rest else ""), re.DOTALL)


def _set(ranges: str, *, negated: bool) -> str:
    ends = [(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(ranges)]
    inside = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ends if low <= high)
    if not inside:  # A range that runs backwards holds nothing.
        return "." if negated else "(?!)"
    return f"[{'^' * negated}{inside}]"
