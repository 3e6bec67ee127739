"""Decodes text files in the encodings that editors and spreadsheets use."""

import sys


def decode(data: bytes) -> str:
    """Read UTF-8, or UTF-16 with its byte order mark. Anything else is Windows-1252, which has no mark."""
    from charset_normalizer import from_bytes

    # The threshold is off, so that no text is refused for looking odd.
    found = from_bytes(
        data, 1, 16, sys.float_info.max, ["utf_8", "utf_16"], preemptive_behaviour=False
    ).best()
    text = data.decode("cp1252", errors="replace") if found is None else str(found)
    return text.replace("\r\n", "\n").replace("\r", "\n")
