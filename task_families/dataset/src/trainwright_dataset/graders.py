"""Grading. The evaluation runs this very code."""

import json
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
NUMBER = re.compile(
    r"(?<![\w.])(?P<sign>[+-]?)[$\u20ac\u00a3\u00a5\u20b9]?(?P<inner_sign>-?)"
    r"((?P<whole>\d{1,50} )?(?P<over>\d{1,50}) ?/ ?(?P<under>\d{1,50})|(?P<digits>\.?\d([\d.,]*\d)?(e[+-]?\d\d?)?))"
    rf"( ?(?P<percent>%|percent)| (?P<scale>{'|'.join(SCALES)})\b)?"
)
HEDGE = re.compile(
    r"\b(or|not|(more|less|greater|fewer) than|at (least|most))\b(?! of)|n't\b"
    r"|[<>\u2260\u2264\u2265\u00b1\u221a\u03c0]|\\(sqrt|pi)"  # These signs make a number a bound or an expression.
)


def plain(text: str) -> str:
    """Return a text in a form in which case, spacing and a final full stop do not matter."""
    return " ".join(unicodedata.normalize("NFC", text).split()).removesuffix(".").casefold()


def marked_answers(text: str) -> list[str]:
    """Return each answer that a text marks as final, with #### or else with a LaTeX box."""
    marked = re.findall(r"####[ \t]*([^#\s](?:(?!####).)*)", text)
    return marked or re.findall(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", text)


def as_number(text: str) -> str | None:
    """Return the number that a reply gives as its answer, in one spelling, or None if it gives none or several."""
    text = text.casefold()
    sentences = re.split(r"(?<=[.!?])\s+|\n+", text.strip())
    last = sentences[-1]
    stated = re.findall(r"\banswer\b[*\s]*(?:is\b|:|=)[*:\s]*(.+?)(?:\.\s|\n|\bbecause\b|\bsince\b|$)", text)
    if places := marked_answers(text):
        if "####" not in text and re.search(r"\bor\b", last):
            places.append(last)
    elif stated:
        places = [place.rpartition("=")[2] if not HEDGE.search(place) else place for place in stated]
        if re.match(r"or\b", last):
            return None
    elif HEDGE.search(last):
        return None
    elif bold := re.findall(r"\*\*([^*]*\d[^*]*)\*\*", last):
        places = bold
    elif re.search(r"\d\W* ?[-+*/x\u00d7\u00f7] ?\W*\d[^=]*=[^=]*$", last[-300:]):
        places = [last.rpartition("=")[2]]
    elif re.match(r"(so|therefore|thus|hence|in total|altogether)\b", last):
        places = [last]
    elif "=" in text.rpartition(last)[0] and re.search(r"[a-z]{2}", last) and re.search(r"\d", last):
        places = [last]  # A sentence that follows the working states its result.
    else:
        places = [text]
    found = [numbers_in(place) for place in places]
    if None in found or any(map(HEDGE.search, places)):
        return None
    distinct = {number for numbers in found for number in numbers or ()}
    return distinct.pop() if len(distinct) == 1 else None


def numbers_in(text: str) -> list[str] | None:
    """Return the numbers in a text, each in one spelling, or None if some digits do not form a number."""
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\[,!]|\\(?=[$%])|(?<=[a-z}])\^\{?[23]\}?|(?<=\d)['\u00a0\u202f](?=\d{3})", "", text)
    text = re.sub(r"[\u2212\u2013]|\b(minus|negative) ", "-", text.replace("{,}", ",").replace("_", " "))
    numbers = []
    for match in NUMBER.finditer(text):
        digits = match["digits"]
        if digits:
            has_thousands = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits)
            if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+,\d+", digits):
                digits = digits.replace(".", "")
            digits = digits.replace(",", "" if has_thousands else ".")
            if digits.count(".") > 1 or len(digits) > 100:
                return None
            scaled = Decimal(digits) * SCALES[match["scale"]] if match["scale"] else Decimal(digits)
            digits = f"{scaled:f}".rstrip("0").rstrip(".") if "." in f"{scaled:f}" else f"{scaled:f}"
        elif int(match["under"]):
            digits = f"{match['whole'] or ''}{match['over']}/{match['under']}"
        else:
            return None
        is_negative = "-" in (match["sign"], match["inner_sign"]) and digits != "0"
        numbers.append(f"{'-' if is_negative else ''}{digits}{'%' if match['percent'] else ''}")
    return numbers


def same_number(given: str, right: str, tolerance: float) -> bool:
    """Compare two results of `as_number`. If only one is a percentage, 50% equals both 50 and 0.5."""

    def values(number: str, other: str) -> list[Fraction]:
        size = sum(map(Fraction, number.strip("-%").split()), Fraction())
        value = -size if number.startswith("-") else size
        return [value, value / 100] if "%" in number and "%" not in other else [value]

    return any(abs(a - b) <= Fraction(str(tolerance)) for a in values(given, right) for b in values(right, given))


def as_json(text: str) -> Any:
    """Return the one JSON object or array in a text, which may have a code fence or words around it, or else None."""
    start = re.search(r"[{\[]", text)
    if not start:
        return None
    try:
        value, end = json.JSONDecoder().raw_decode(text, start.start())
    except (ValueError, RecursionError):
        return None
    return None if re.search(r"[{\[]", text[end:]) else value


def json_fields(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], str]:
    """Return the innermost values of a JSON value by their paths. A field that is null counts as absent."""
    if value and isinstance(value, dict | list) and len(path) < 32:
        children = (
            [(plain(key), child) for key, child in value.items()] if isinstance(value, dict) else enumerate(value)
        )
        return {key: text for name, child in children for key, text in json_fields(child, (*path, name)).items()}
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or (value == {} and not path):
        return {}
    return {path: plain(value if isinstance(value, str) else json.dumps(value))}


def share_of_equal_fields(given: Any, right: Any) -> float:
    """Return the share of the fields of either value that are the same in both, so that an extra field costs too."""
    if given is None or type(given) is not type(right):
        return 0.0
    given_fields, right_fields = json_fields(given), json_fields(right)
    paths = given_fields.keys() | right_fields.keys()
    return sum(given_fields.get(path) == right_fields.get(path) for path in paths) / len(paths) if paths else 1.0


class Grader:
    """A built-in grader. `choices` maps each label as the model writes it to the label as the data spells it."""

    def __init__(self, name: str, tolerance: float, worked: bool, choices: Mapping[str, str]) -> None:
        self.name = name
        self.tolerance = tolerance
        self.worked = worked
        self.labels = {plain(form): label for written, label in choices.items() for form in (written, label)}

    def read(self, reply: str | None) -> str | None:
        """Return the answer that a reply gives, or None if the reply does not have the required form."""
        if not reply:
            return None
        if self.name == "numeric":
            return as_number(reply)
        if self.worked and (marked := marked_answers(reply)):
            if len(set(map(plain, marked))) > 1:
                return None
            reply = marked[-1].strip()
        if self.name == "choice":
            return self.labels.get(plain(reply)) or self.labels.get(plain(reply).strip("()[]\"'*"))
        if self.name == "json":
            value = as_json(reply)
            return None if value is None else json.dumps(value, ensure_ascii=False)
        return reply

    def score(self, task: Mapping[str, Any], reply: str | None) -> float:
        """Return a reply's best score against any of an item's right answers."""
        given = self.read(reply)
        if given is None:
            return 0.0
        return max(self.compare(given, str(answer)) for answer in (task["answer"], *task.get("other_answers", ())))

    def compare(self, given: str, answer: str) -> float:
        if self.name == "numeric":
            right = as_number(answer)
            return float(right is not None and same_number(given, right, self.tolerance))
        if self.name == "json":
            return share_of_equal_fields(as_json(given), as_json(answer))
        return float(plain(given) == plain(answer))
