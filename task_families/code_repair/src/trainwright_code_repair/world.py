"""Small Python projects with a planted bug, and tools that read, edit and test them."""

import functools
import json
import random
from typing import Any

from trainwright import run_isolated

SHAPES = {"tiny": (1, 2, 1), "small": (2, 2, 1), "standard": (3, 3, 1), "hard": (4, 4, 2)}
"""Each level's number of modules, of functions in a module, and of bugs."""
MODULES = "shop bank farm game trip garden school hotel river market ticket kitchen orchard harbor museum studio"
FUNCTIONS = "tally score gauge blend rank merge weigh rate mix judge measure figure assess settle adjust report"
NUMBERS = "price count width height speed age cost gain load depth rent fee mass size wage toll"
LISTS = "prices marks sizes loads costs gains rents fees"
HIDDEN_TESTS_A_FUNCTION = 6
MAX_FILE_CHARACTERS = 20_000

# Each kind of function has a docstring, a body, and the bugs that can replace a piece of that body.
ONE_LINERS = [
    ("Add {a} and {b}.", "return {a} + {b}", "{a} + {b}", ["{a} - {b}", "{a} * {b}", "{a} + {a}"]),
    ("Subtract {b} from {a}.", "return {a} - {b}", "{a} - {b}", ["{a} + {b}", "{b} - {a}", "{a} * {b}"]),
    ("Multiply {a} by {b}.", "return {a} * {b}", "{a} * {b}", ["{a} + {b}", "{a} - {b}", "{b} * {b}"]),
    ("Add {n} to {a}.", "return {a} + {n}", "{a} + {n}", ["{a} + {m}", "{a} - {n}", "{a} * {n}"]),
    ("Subtract {n} from {a}.", "return {a} - {n}", "{a} - {n}", ["{a} - {m}", "{a} + {n}", "{n} - {a}"]),
    ("Multiply {a} by {n}.", "return {a} * {n}", "{a} * {n}", ["{a} * {m}", "{a} + {n}"]),
    ("Tell if {a} is above {b}.", "return {a} > {b}", "{a} > {b}", ["{a} < {b}", "{a} == {b}"]),
    ("Tell if {a} is below {n}.", "return {a} < {n}", "{a} < {n}", ["{a} > {n}", "{a} == {n}"]),
    ("Give the max of {xs}.", "return max({xs})", "max({xs})", ["min({xs})", "sum({xs})", "len({xs})"]),
    ("Give the min of {xs}.", "return min({xs})", "min({xs})", ["max({xs})", "sum({xs})", "{xs}[0]"]),
    ("Give the sum of {xs}.", "return sum({xs})", "sum({xs})", ["max({xs})", "len({xs})", "{xs}[0]"]),
]
LOOPS = [
    (
        "Count the {xs} that are above {a}.",
        "found = 0\nfor value in {xs}:\n    if value > {a}:\n        found += 1\nreturn found",
        "value > {a}",
        ["value < {a}", "value >= {a}"],
    ),
    (
        "Add up the {xs}, each multiplied by {n}.",
        "total = 0\nfor value in {xs}:\n    total += value * {n}\nreturn total",
        "total += value * {n}",
        ["total = value * {n}", "total += value + {n}", "total += value * {m}"],
    ),
    (
        "List the differences between each of the {xs} and the one before, from index 1.",
        "steps = []\nfor index in range(1, len({xs})):\n    steps.append({xs}[index] - {xs}[index - 1])\nreturn steps",
        "range(1, len({xs}))",
        ["range(len({xs}))", "range(2, len({xs}))", "range(1, len({xs}) - 1)"],
    ),
    (
        "Limit {a} to at most {b} and at least {n}. The lower limit wins.",
        "if {a} > {b}:\n    {a} = {b}\nif {a} < {n}:\n    {a} = {n}\nreturn {a}",
        "{a} < {n}",
        ["{a} > {n}", "{a} < {b}"],
    ),
]


def make_item(level: str, rng: random.Random) -> dict[str, Any]:
    """Return a project whose visible tests and hidden tests both reveal each of its bugs."""
    module_count, functions_a_module, bug_count = SHAPES[level]
    kinds = ONE_LINERS if level in ("tiny", "small") else ONE_LINERS + LOOPS * 2
    modules = rng.sample(MODULES.split(), module_count)
    names = rng.sample(FUNCTIONS.split(), module_count * functions_a_module)
    broken = rng.sample(names, bug_count)
    item: dict[str, Any] = {"files": {}, "visible_tests": [], "hidden_tests": [], "fixes": []}
    tests = [f"import {', '.join(modules)}\n"]
    for index, module in enumerate(modules):
        own_names = names[index * functions_a_module : (index + 1) * functions_a_module]
        functions = make_module(rng, kinds, own_names, broken)
        item["files"][f"{module}.py"] = "\n".join(function["source"] for function in functions)
        for name, function in zip(own_names, functions, strict=True):
            (arguments, expected), *hidden = function["cases"]
            call = f"{module}.{name}({', '.join(map(repr, arguments))})"
            tests.append(f"def test_{name}():\n    assert {call} == {expected}\n")
            item["visible_tests"].append(f"test_{name}")
            item["hidden_tests"] += [[f"{module}.{name}", *case] for case in hidden]
            if name in broken:
                item["fixes"].append({"path": f"{module}.py", "old": function["bug"], "new": function["fix"]})
    item["files"]["tests.py"] = "\n".join(tests)
    symptom = f"test_{broken[0]} fails." if level == "tiny" else "Some tests fail."
    prompt = f"{symptom} Fix the code. Files: {', '.join(item['files'])}"
    return {"prompt": prompt, "answer": "; ".join(fix["new"] for fix in item["fixes"]), **item}


def make_module(rng: random.Random, kinds: list[Any], names: list[str], broken: list[str]) -> list[dict[str, Any]]:
    """Return the functions of a module in which the text of each bug occurs only once."""
    while True:
        functions = [make_function(rng, rng.choice(kinds), name, name in broken) for name in names]
        source = "".join(function["source"] for function in functions)
        if all(source.count(function["bug"]) == 1 for function in functions if function["bug"]):
            return functions


def make_function(rng: random.Random, kind: Any, name: str, is_broken: bool) -> dict[str, Any]:
    """Return a function's source and test cases. The first two cases reveal its bug, if it has one."""
    docstring, body, piece, bugs = kind
    words = dict(zip("abnm", [*rng.sample(NUMBERS.split(), 2), *rng.sample(range(2, 10), 2)], strict=True))
    words["xs"] = rng.choice(LISTS.split())
    parameters = [key for key in ("xs", "a", "b") if f"{{{key}}}" in body]
    lines = [f"def {name}({', '.join(f'{{{key}}}' for key in parameters)}):", f'"""{docstring}"""', *body.split("\n")]
    right = "\n    ".join(lines).format(**words) + "\n"
    fix, bug = piece.format(**words), rng.choice(bugs).format(**words) if is_broken else ""
    source = right.replace(fix, bug) if is_broken else right
    right_function = define(right, name)
    given_function = define(source, name) if is_broken else right_function
    cases: list[Any] = []
    while len(cases) <= HIDDEN_TESTS_A_FUNCTION:
        arguments = [rng.choices(range(1, 13), k=4) if key == "xs" else rng.randint(1, 12) for key in parameters]
        expected = right_function(*arguments)
        reveals_bug = not is_broken or len(cases) >= 2 or given_function(*arguments) != expected
        # The last case differs from the first, so that returning the visible test's value is not enough.
        varies = len(cases) < HIDDEN_TESTS_A_FUNCTION or expected != cases[0][1]
        if reveals_bug and varies:
            cases.append([arguments, expected])
    return {"source": source, "cases": cases, "bug": bug, "fix": fix}


def define(source: str, name: str) -> Any:
    """Run source that this module generated. A model's code is run only by `run_isolated`."""
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace[name]


def read_file(task: dict[str, Any], path: str) -> str:
    """Show a file."""
    if path not in task["files"]:
        raise ValueError(f"the files are {', '.join(task['files'])}")
    return str(task["files"][path]).strip()


def edit_file(task: dict[str, Any], path: str, old: str, new: str) -> str:
    """Replace old with new."""
    read_file(task, path)
    text = task["files"][path]
    if text.count(old) != 1:
        raise ValueError(f"old must occur once, and occurs {text.count(old)} times")
    if len(text) + len(new) > MAX_FILE_CHARACTERS:
        raise ValueError("the file would be too long")
    task["files"][path] = text.replace(old, new.encode(errors="replace").decode())
    return "ok"


def run_tests(task: dict[str, Any]) -> str:
    """Run tests.py."""
    outcomes = run_isolated(task["files"], [(f"tests.{test}", []) for test in task["visible_tests"]])
    results = zip(task["visible_tests"], outcomes, strict=True)
    failures = [f"{test} fails: {outcome['error'][:100]}" for test, outcome in results if "error" in outcome]
    return "\n".join(failures) or "all pass"


def solve(task: dict[str, Any]) -> tuple[list[tuple[str, dict[str, Any]]], str]:
    calls: list[tuple[str, dict[str, Any]]] = []
    if not task["prompt"].startswith("test_"):
        calls += [("run_tests", {}), ("read_file", {"path": "tests.py"})]
    for fix in task["fixes"]:
        calls += [("read_file", {"path": fix["path"]}), ("edit_file", dict(fix))]
    return [*calls, ("run_tests", {})], "done"


def correct(task: dict[str, Any], rollout: Any) -> float:
    """1 if every hidden test passes. The code gets only the inputs, and its results are compared out here."""
    files = {path: text for path, text in task["files"].items() if path != "tests.py"}
    return passes_hidden_tests(json.dumps([files, task["hidden_tests"]]))


@functools.lru_cache(maxsize=256)
def passes_hidden_tests(project_json: str) -> float:
    """Run the hidden tests. The result is cached, because the rollouts of a group often end with the same files."""
    files, tests = json.loads(project_json)
    outcomes = run_isolated(files, [(function, arguments) for function, arguments, _ in tests])
    return float(json.dumps(outcomes) == json.dumps([{"value": expected} for _, _, expected in tests]))


def progress(task: dict[str, Any], rollout: Any) -> float:
    """The share of the useful steps that the model took: reading the broken file, editing it, and finishing."""
    paths = {fix["path"] for fix in task["fixes"]}
    used = {call.name for call in rollout.calls if not call.error and call.arguments.get("path") in paths}
    return (len(used) + (rollout.answer is not None)) / 3


TOOLS = [read_file, edit_file, run_tests]
