"""The identity of an input, by which its outputs are recognized in a later command."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ..imagery.io.http import is_url, redact_url

# The query parameters of AWS, Google Cloud and CloudFront signatures, of Azure's SAS tokens, and of plain tokens.
_SIGNATURE_PARAMETER_PATTERN = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|signature|key-pair-id"
    r"|sig|s(e|t|p|v|r|s|i|rt|pr|ip|dd)|sk(oid|tid|t|e|s|v)|(access_?)?token|api_?key",
    re.I,
)


def compute_digest(value: Any) -> str:
    """Return a hexadecimal hash of a value that JSON can serialize, with `str` for any other type."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def get_source_key(source: str | Path) -> str:
    """Return a string that is equal for all spellings of a source, and contains no credentials."""
    if is_url(source):
        query = parse_qsl(urlsplit(str(source)).query, keep_blank_values=True)
        parameters = sorted(pair for pair in query if not _SIGNATURE_PARAMETER_PATTERN.fullmatch(pair[0]))
        return redact_url(source) + (f" {compute_digest(parameters)}" if parameters else "")
    directory, name = os.path.split(os.path.abspath(source))  # noqa: PTH100 - A symlink is a scene of its own.
    return os.path.join(os.path.realpath(directory), name)  # noqa: PTH118 - Several times faster than pathlib.
