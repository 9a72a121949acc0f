"""Finds where an interrupted `decodax generate` stopped, from the output that it left."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from .items import Item


class Progress(NamedTuple):
    """What an output already holds.

    Attributes:
        records: Its whole answers, those of blank lines included.
        prompts: Those that are not of blank lines. A seed's samples follow from that index.
        size: Their bytes. Anything after them is the start of an answer that was cut off.
    """

    records: int = 0
    prompts: int = 0
    size: int = 0


def _answers(lines: list[bytes], item: Item, form: str) -> bool:
    """Whether a record can be an item's answer. Plain text shows only whether the item was blank."""
    if form != "jsonl":
        return item.value is not None or not b"".join(lines).strip()
    try:
        return json.loads(lines[0])["input"] == ("" if item.value is None else item.value)
    except (ValueError, KeyError, TypeError):
        return False


def skip_answered(path: str, items: Iterator[Item], form: str, count: int) -> tuple[Progress, Iterator[Item]]:
    """What the output answers, and the items that are left. In text, an answer has `count` lines."""
    progress = Progress()
    if not os.path.exists(path):
        return progress, items
    if not os.path.isfile(path):
        raise ValueError(f"--resume reads what {path} holds, so that must be an ordinary file")
    per_record = 1 if form == "jsonl" else count
    with open(path, "rb") as file:
        while lines := list(itertools.islice(file, per_record)):
            item = next(items, None)
            is_whole = len(lines) == per_record and lines[-1].endswith(b"\n")
            if item is None or (is_whole and not _answers(lines, item, form)):
                fault = "has more answers than there are inputs" if item is None else f"does not answer {item.place}"
                raise ValueError(f"{path} {fault}; resume with the input and the flags of the run that wrote it")
            if not is_whole:
                return progress, itertools.chain([item], items)
            progress = Progress(
                records=progress.records + 1,
                prompts=progress.prompts + (item.value is not None),
                size=progress.size + sum(map(len, lines)),
            )
    return progress, items
