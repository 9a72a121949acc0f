"""What a text must be before it is tokenised."""

# In characters. Tokenising takes about a second, and 200 MB, for each million.
LONGEST_TEXT = 2 * 10**6


def check_text(text: str) -> None:
    """Raises a ValueError, whose message has no subject, if no tokenizer should be given this text."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}; split it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"is not valid Unicode at character {error.start}") from error
