"""Explains a model's score: what a constant answer would get, where the model goes wrong, and whether it collapsed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trainwright import Attempt, Family, GradedAnswer, Rollout

_CONFUSIONS_SHOWN = 5
_MISTAKES_SHOWN = 3
_NEARLY_ALL = 0.98
_MOST = 0.8
_FAR_TOO_OFTEN = 0.3


@dataclass(frozen=True)
class Confusion:
    """How often the model gave one label where another was right."""

    expected: str
    given: str | None
    count: int


@dataclass(frozen=True)
class Mistake:
    """An item that the model got wrong. `given` is None if it gave no answer."""

    prompt: str
    expected: str | None
    given: str | None


@dataclass(frozen=True)
class Explanation:
    """What a person should know about a model's answers on one split. The fields are those of `improve --json`."""

    split: str
    commonest_answer: str | None
    """The commonest answer of the train split, if the task has such a split."""
    commonest_answer_score: float | None
    confusions: list[Confusion]
    """The pairs of labels that were mixed up most often. It is empty unless the answers are labels."""
    mistakes: list[Mistake]


def explain(family: Family, split: str, answers: Sequence[GradedAnswer]) -> Explanation:
    """Describe a model's answers. There must be at least one."""
    commonest, commonest_score = None, None
    if train_answers := family.train_answers():
        commonest = Counter(train_answers).most_common(1)[0][0]
        grades = [Attempt(dict(answer.item), Rollout(commonest, "answer")).score(family) for answer in answers]
        commonest_score = sum(grades) / len(grades)

    wrong = [_mistake(family, answer) for answer in answers if answer.score < 1]
    pairs = Counter((str(mistake.expected), mistake.given) for mistake in wrong if family.choices)
    confusions = [Confusion(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS_SHOWN)]
    return Explanation(split, commonest, commonest_score, confusions, wrong[:_MISTAKES_SHOWN])


def collapsed_answer(answers: Sequence[GradedAnswer]) -> tuple[str | None, float] | None:
    """If a model gives one answer far more often than that answer is right, return the answer and its share."""
    if not answers:
        return None
    favourite, count = Counter(answer.answer for answer in answers).most_common(1)[0]
    share = count / len(answers)
    wrong_share = sum(answer.answer == favourite and answer.score < 1 for answer in answers) / len(answers)
    # With one very common label, always giving it is rarely wrong, but the model has still learnt nothing else.
    if (share >= _NEARLY_ALL and wrong_share > 0) or (share >= _MOST and wrong_share >= _FAR_TOO_OFTEN):
        return favourite, share
    return None


def _mistake(family: Family, answer: GradedAnswer) -> Mistake:
    expected = str(answer.item["answer"]) if "answer" in answer.item else None
    given = family.read_answer(answer.answer) or answer.answer if answer.answer else None
    return Mistake(answer.item["prompt"], expected, given)
