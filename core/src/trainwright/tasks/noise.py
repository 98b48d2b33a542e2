"""Makes some of a job's demonstrations wrong, as those of a weak teacher would be."""

from collections.abc import Mapping

_CODE_FILE = "environment.py"
_WRONG_DEMONSTRATIONS = '''

def _new_tasks(rng):
    while True:
        yield make_task(rng)


_right_demonstrations = globals().get("demonstrations", _new_tasks)


def demonstrations(rng):
    """A share of the prompts is shown with the solution of another task. The rubric is not affected."""
    from random import Random

    for task in _right_demonstrations(rng):
        prompt_rng = Random(task["prompt"])
        yield {{**make_task(prompt_rng), "prompt": task["prompt"]}} if prompt_rng.random() < {share!r} else task
'''


def with_wrong_demonstrations(files: Mapping[str, str], share: float) -> dict[str, str]:
    """Return a plain-Python job in which this share of the demonstrations solve another item than the one they show."""
    return {**files, _CODE_FILE: files[_CODE_FILE] + _WRONG_DEMONSTRATIONS.format(share=share)}
