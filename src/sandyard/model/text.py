"""Decodes text as editors save it: in UTF-8, or in the encoding that its byte order mark names."""


def _decode(data: bytes, errors: str) -> tuple[str, str]:
    import webencodings  # most commands decode no file, and start faster without it

    text, encoding = webencodings.decode(data, "utf-8", errors)
    return text, encoding.name


def decode(data: bytes, errors: str = "strict") -> str:
    """Return the text without its byte order mark."""
    return _decode(data, errors)[0]


def encoding_of(start: bytes) -> str:
    """Return "utf-8", "utf-16le" or "utf-16be". These codecs keep a byte order mark as a part of the text."""
    return _decode(start[:3], "replace")[1]
