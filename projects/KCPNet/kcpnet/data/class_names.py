"""Class name normalization, which merges spellings that differ in case, whitespace or Unicode form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

# ANSI color codes, control characters, zero-width spaces, direction marks and the byte order mark.
_INVISIBLE_PATTERN = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\u200b\u200e\u200f\ufeff]")


def normalize_class_name(name: str) -> str:
    """Apply NFKC normalization, remove invisible characters and collapse whitespace."""
    return " ".join(_INVISIBLE_PATTERN.sub("", unicodedata.normalize("NFKC", name)).split())


@lru_cache(maxsize=4096)
def get_class_key(name: str) -> str:
    """Return a case-insensitive key that is equal for all spellings of one class."""
    return normalize_class_name(name).casefold()


def select_class_spellings(names: Iterable[str]) -> list[str]:
    """Return the most frequent spelling of each class in `names`, normalized and sorted."""
    counts = Counter(names)
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    return sorted({get_class_key(name): normalize_class_name(name) for name in rarest_first}.values())
