"""Stable hashes and seeds. Stored keys and every split depend on these functions, so they must never change."""

import hashlib
import hmac
import json


def digest(*parts: object, key: str = "") -> str:
    """Return a hexadecimal hash of values that can be written as JSON. With `key`, the hash depends on that secret."""
    message = json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()
    return hmac.new(key.encode(), message, hashlib.sha256).hexdigest()


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`. It is below 2**53, so JSON keeps it exact."""
    return int(digest(*parts)[:13], 16)
