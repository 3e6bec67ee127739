"""Decodes text files in the encodings that editors and spreadsheets use."""


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or Windows-1252, and end every line with a line feed."""
    from charset_normalizer import from_bytes

    # With no sample to score, the first encoding that fits wins. Scoring misreads short files.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
