"""Works out what kind of answers a file holds, and turns its rows into items."""

import collections
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainwright import ConfigError, Item
from trainwright_dataset.config import BUILT_IN_GRADERS, MAX_CHOICES, ReadOptions
from trainwright_dataset.graders import as_json, marked_answers, plain
from trainwright_dataset.numeric import infer_decimal_mark, is_surely_a_number, normalize_number
from trainwright_dataset.rows import Row, RowReader

_MAX_LABEL_CHARACTERS = 120
_MIN_ROWS_PER_LABEL = 3
_MAX_SHARE_OF_UNIQUE_ANSWERS = 0.05
_MAX_SCATTERED_CLASS_IDS = 5
_CALCULATOR_NOTE = re.compile(r"<<[^<>=\n]*=[^<>\n]*>>")


@dataclass(frozen=True)
class AnswerFormat:
    """How the answers of all of a task's files become those of its items."""

    worked: bool = False
    choices: tuple[str, ...] = ()
    is_version_1: bool = False
    """Whether the task was stored by version 1 of the family, so that it must get the items that it had then."""

    def written_choices(self) -> dict[str, str]:
        """Map each label as the model writes it, with spaces for underscores, to the label itself.

        Labels that would then be written alike keep their spelling.
        """
        if self.is_version_1:
            return {label: label for label in self.choices}
        spaced = {label: " ".join(label.replace("_", " ").split()) or label for label in self.choices}
        uses = collections.Counter(map(plain, spaced.values()))
        return {form if uses[plain(form)] == 1 else label: label for label, form in spaced.items()}


@dataclass(frozen=True)
class AnswerSurvey:
    """The distinct answers of a file. For a worked answer, only the final answer is counted."""

    reader: RowReader
    counts: collections.Counter[str]
    first_lines: Mapping[str, int]
    worked: bool
    has_alternatives: bool

    def decimal_mark(self, default: str | None = None) -> str:
        """Return the file's decimal mark. Raises ConfigError if that is ambiguous and there is no `default`."""
        # The convention of marking an answer with #### comes with English numbers, such as 1,200.
        answers = ((line, answer) for answer, line in self.first_lines.items())
        return infer_decimal_mark(self.reader, answers, default or ("." if self.worked else None))


class ParsedRow(NamedTuple):
    line: int
    item: Item
    """The item has no "prompt" or no "answer" if the row left that cell empty."""
    group: str
    """The row's value in the `group_by` column, or "" if there is none."""


def survey_answers(location: str, options: ReadOptions, sha256: str) -> AnswerSurvey:
    """Read a file's answers. Raises ConfigError if the file is malformed."""
    # The graders that read a file in the same way share one survey.
    grader = "exact" if options.grader in ("numeric", "choice") else options.grader
    return _cached_survey(location, options.model_copy(update={"grader": grader}), sha256)


@functools.lru_cache(maxsize=3)
def _cached_survey(location: str, options: ReadOptions, sha256: str) -> AnswerSurvey:
    return survey_rows(RowReader(location, options), options)


def survey_rows(reader: RowReader, options: ReadOptions) -> AnswerSurvey:
    """Count the answers that a reader gives."""
    counts: collections.Counter[str] = collections.Counter()
    first_lines: dict[str, int] = {}
    has_alternatives = False
    for row in reader:
        has_alternatives = has_alternatives or len(row.answers) > 1
        for answer in row.answers:
            counts[answer] += 1
            first_lines.setdefault(answer, row.line)

    worked_rows = sum(count for answer, count in counts.items() if _final_answer(answer))
    # A user's own grader gets each answer as it was written.
    if options.grader not in BUILT_IN_GRADERS or 2 * worked_rows <= counts.total():
        return AnswerSurvey(reader, counts, first_lines, False, has_alternatives)
    final_counts: collections.Counter[str] = collections.Counter()
    final_lines: dict[str, int] = {}
    for answer, count in counts.items():
        final = _final_answer(answer) or answer
        final_counts[final] += count
        final_lines.setdefault(final, first_lines[answer])
    return AnswerSurvey(reader, final_counts, final_lines, True, has_alternatives)


def infer_grader(survey: AnswerSurvey, options: ReadOptions, has_tolerance: bool) -> tuple[str, str]:
    """Return the grader that suits a file's answers, and the reason. In doubt, it is `exact`."""
    answers = survey.counts
    if options.choices:
        return "choice", "the task lists choices"
    if answers and all(answer[0] in "{[`" and _is_json(answer) for answer in answers):
        return "json", "every answer is JSON"
    are_labels = not survey.worked and not survey.has_alternatives and _look_like_labels(answers)
    # Answers that all look like 3/4 may be dates or scores.
    are_numbers = all(map(is_surely_a_number, answers)) and not all("/" in answer for answer in answers)
    if are_labels and (not are_numbers or (_look_like_class_ids(answers) and not has_tolerance)):
        return "choice", f"the answers are {len(set(map(plain, answers)))} labels"
    if not are_numbers:
        return "exact", "the answers are free text"
    try:
        options.decimal or survey.decimal_mark()
    except ConfigError as error:
        return "exact", f"the numbers are ambiguous ({error})"
    return "numeric", "every answer is a number"


def infer_choices(survey: AnswerSurvey) -> tuple[str, ...]:
    """Return the distinct answers, each in its commonest spelling. Raises ConfigError if there are too many."""
    rarest_first = sorted(survey.counts, key=lambda answer: (survey.counts[answer], answer))
    spellings = {plain(answer): answer for answer in rarest_first}
    if len(spellings) > MAX_CHOICES:
        problem = f"it has {len(spellings):,} different answers, and the limit for choices is {MAX_CHOICES:,}"
        raise ConfigError(f'{survey.reader.location}: {problem}: set grader = "exact"')
    return tuple(spellings[key] for key in sorted(spellings))


def read_items(
    reader: RowReader, options: ReadOptions, answer_format: AnswerFormat, decimal_mark: str | None
) -> Iterator[ParsedRow]:
    """Turn each row into an item. Raises ConfigError if an answer does not suit the grader or the listed choices."""
    choices = {} if answer_format.is_version_1 else answer_format.written_choices()
    written = {label: form for form, label in choices.items()}
    labels = {plain(form): label for label in written for form in (written[label], label)}
    labels |= {plain(choice): choice for choice in options.choices}
    is_train_file = reader.location == options.file

    def normalize(answer: str, line: int) -> str:
        if decimal_mark:
            if number := normalize_number(answer, decimal_mark):
                return number
            problem = f'{answer[:40]!r} is not a plain number, as grader = "numeric" needs'
            raise reader.error_at(line, f"{problem}: correct it, or choose another grader")
        if options.grader == "json":
            if (value := as_json(answer)) is not None:
                return json.dumps(value, ensure_ascii=False)
            problem = f'{answer[:40]!r} is not a JSON object or array, as grader = "json" needs'
            raise reader.error_at(line, f"{problem}: correct it, or choose another grader")
        if options.choices and is_train_file and plain(answer) not in labels:
            raise reader.error_at(line, f"{answer[:40]!r} is none of the choices: correct it, or add it to choices")
        return labels.get(plain(answer), answer) if labels else answer

    for row in reader:
        item: Item = {}
        if prompt := _build_prompt(row, options.prompt):
            item["prompt"] = prompt
        if row.answers:
            finals = [(answer_format.worked and _final_answer(text)) or text for text in row.answers]
            answer, *others = dict.fromkeys(normalize(final, row.line) for final in finals)
            item["answer"] = answer
            reply = _worked_reply(row.answers[0], answer) if answer_format.worked else written.get(answer, answer)
            if reply != answer:
                item["reply"] = reply
            if others:
                item["other_answers"] = others
        if row.earlier:
            item["earlier_messages"] = list(row.earlier)
        if options.keep:
            item["row"] = {name: row.cells[name] for name in options.keep}
        yield ParsedRow(row.line, item, row.cells.get(options.group_by or "", ""))


def _build_prompt(row: Row, columns: Sequence[str]) -> str:
    if len(columns) == 1:
        return row.cells[columns[0]]
    return "\n".join(f"{name}: {row.cells[name]}" for name in columns if row.cells[name])


def _final_answer(text: str) -> str | None:
    """Return the answer at the end of a worked answer, or None if the text is not a worked answer."""
    if "####" not in text and "\\boxed" not in text:
        return None
    marked = marked_answers(text)
    # A #### that more lines follow is a Markdown heading.
    if not marked or ("####" in text and (len(marked) > 1 or not text.endswith(marked[0]))):
        return None
    return marked[-1].strip()


def _worked_reply(text: str, answer: str) -> str:
    """Return the working without calculator notes, and then the final answer on a line of its own."""
    working = ""
    if _final_answer(text):
        working = text.rpartition("####")[0] if "####" in text else text
    return f"{_CALCULATOR_NOTE.sub('', working).strip()}\n#### {answer}".lstrip()


def _is_json(answer: str) -> bool:
    return answer[-1] in "}]`" and as_json(answer) is not None


def _look_like_labels(answers: collections.Counter[str]) -> bool:
    """Return whether answers are short, and repeat so often that a new row would rarely have a new answer."""
    if any(len(answer) > _MAX_LABEL_CHARACTERS or "\n" in answer for answer in answers):
        return False
    counts: collections.Counter[str] = collections.Counter()
    for answer, count in answers.items():
        counts[plain(answer)] += count
    rows, unique = counts.total(), sum(count == 1 for count in counts.values())
    most_labels = min(MAX_CHOICES, rows / _MIN_ROWS_PER_LABEL)
    return 2 <= len(counts) <= most_labels and unique <= _MAX_SHARE_OF_UNIQUE_ANSWERS * rows


def _look_like_class_ids(answers: collections.Counter[str]) -> bool:
    """Return whether answers are integers that are very few, or that count up from -1, 0 or 1 with hardly a gap."""
    if not all(re.fullmatch(r"-?\d+", answer) for answer in answers):
        return False
    ids = sorted(map(int, answers))
    return len(ids) <= _MAX_SCATTERED_CLASS_IDS or (abs(ids[0]) <= 1 and len(ids) >= 0.95 * (ids[-1] - ids[0] + 1))
