"""Grading. The evaluation runs this very code."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"[+-]?(\d{1,100}(\.\d{0,100})?|\.\d{1,100})(e[+-]?\d\d?)?", re.ASCII)


def plain(text: str) -> str:
    """Case, spacing and a full stop are forgiven."""
    return " ".join(unicodedata.normalize("NFC", text).split()).removesuffix(".").casefold()


def as_number(text: str) -> Decimal | None:
    text = plain(text).replace("\u2212", "-")
    text = text.replace(",", "" if re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) else ".")
    return Decimal(text) if NUMBER.fullmatch(text) else None


def as_choice(text: str, choices: list[str]) -> str | None:
    """Also in brackets or quotes, as in (B) or B)."""
    known, said = {plain(choice) for choice in choices}, plain(text)
    return next((form for form in (said, said.strip("()[]\"'*")) if form in known), None)


def matches(grader: str, reply: str | None, answer: str, options: dict[str, Any]) -> bool:
    if reply is None:
        return False
    if grader == "numeric":
        given, right = as_number(reply), as_number(answer)
        return given is not None and right is not None and abs(given - right) <= Decimal(str(options["tolerance"]))
    return (as_choice(reply, options["choices"]) if grader == "choice" else plain(reply)) == plain(answer)


def has_the_form(grader: str, reply: str | None, options: dict[str, Any]) -> bool:
    if reply and grader == "numeric":
        return as_number(reply) is not None
    return bool(as_choice(reply, options["choices"]) if reply and grader == "choice" else reply)
