"""Keeps text that callers choose within a length, in metrics, spans and logs."""

MARK = "...(cut)..."


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since names often differ at the end, and a traceback ends with its cause."""
    if len(text) <= most:
        return text
    kept = (most - len(MARK)) // 2
    return text[:kept] + MARK + text[-kept:]
