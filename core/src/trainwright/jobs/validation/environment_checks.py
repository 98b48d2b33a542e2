"""Checks an agent's environment by running it: its items, its tools and its rubric."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainwright.jobs.problem import Problem
from trainwright.jobs.settings import JobSettings, Stage
from trainwright.jobs.validation.family_samples import FamilySamples
from trainwright.jobs.validation.rubric_ranking import ranking_problem, wrong_solutions
from trainwright.rollout.demonstrations import Demonstration, Demonstrations
from trainwright.rollout.dialects import DIALECTS
from trainwright.rollout.digest import digest
from trainwright.rollout.environment import Environment, EnvironmentFault, Scored, play
from trainwright.rollout.loop import EARLIER_MESSAGES, Call, Replay, Rules, Solution, ToolError
from trainwright.rollout.messages import ToolCall
from trainwright.rollout.plan import Plan
from trainwright.rollout.tools import Tool
from trainwright.sandbox.clock import FairClock
from trainwright.sandbox.host import was_killed
from trainwright.tasks.family import Item
from trainwright.tasks.task import Limits

ITEMS = 48
FEWEST_DISTINCT_ITEMS = 8
TOTAL_SECONDS = 20.0
_SEEDS_CHECKED_CLOSELY = range(0, ITEMS, 7)
_TOKEN = re.compile(r"[A-Za-z]{1,4}|\n|\s{2,8}|\S")
_TOKENS_A_MESSAGE = 6
_USE_RNG = "use only rng, not the random module, the clock or a counter"
_NATIVE_TOOL_PREAMBLE_TOKENS = 100


class EnvironmentChecks:
    """Runs every check that the problems found so far leave possible, and collects the problems."""

    def __init__(self, code_file: str, samples: FamilySamples, settings: JobSettings, limits: Limits) -> None:
        self._code_file = code_file
        self._samples = samples
        self._settings = settings
        self._limits = limits
        self._rules = settings.applied_to(samples.rules)
        self.clock = FairClock()
        """Limits the time of all checks together. It must be ticking while they run."""
        self.was_killed = False
        """Whether the environment's process was killed, perhaps from outside."""
        self._lines: dict[str, int] = {}
        self.problems: list[Problem] = []
        self.turns_needed = 0
        """The fewest turns in which the environment's own `solve` finishes an item, or 0 if that is not known."""

    @contextlib.contextmanager
    def reporting_faults(self, code: str, activity: str) -> Iterator[None]:
        """Report a fault in the block as a problem. A fatal fault is also raised again, because it ends the checks."""
        try:
            if self.clock.seconds > TOTAL_SECONDS:
                raise EnvironmentFault("timeout", f"validation's {TOTAL_SECONDS:g} s are used up", fatal=True)
            yield
        except EnvironmentFault as fault:
            self.was_killed |= was_killed(fault)
            if fault.code == "raised":  # The agent's code raised an exception of its own.
                self._report(code, f"{activity}: {fault}", fault.line)
            else:
                self._report(fault.code, f"{activity}: {fault}" if fault.fatal else str(fault), fault.line)
            if fault.fatal:
                raise

    async def run(self, environment: Environment, second: Environment, stages: Sequence[Stage]) -> None:
        """Check what these stages need of an environment. `second` is another instance of the environment."""
        self._lines = dict(environment.lines)
        rubric_stages = [self._settings.for_stage(stage) for stage in stages if stage.uses_rubric]
        only_demonstrations = all(stage.uses_demonstrations and not stage.uses_rubric for stage in stages)
        is_needed = {"rubric": bool(rubric_stages)}
        is_needed["make_task"] = not (only_demonstrations and environment.has_demonstrations)
        for fault in environment.problems:
            if is_needed.get(fault.code, True):
                self._report(fault.code, str(fault), fault.line)
        tools_match = environment.tools is not None and self._check_tool_signatures(environment.tools)

        items = await self._check_items(environment, second) if is_needed["make_task"] else []
        if not tools_match:
            return
        if any(stage.uses_demonstrations for stage in stages) and (items or environment.has_demonstrations):
            await self._check_demonstrations(environment, second)
        if not items:
            return
        for call in self._samples.stateless_calls:
            await self._check_tool_call(environment, items[0], call)
        if environment.rubric:
            for stage in rubric_stages:
                await self._check_rubric(environment, [items[seed] for seed in _SEEDS_CHECKED_CLOSELY], stage)

    async def _check_items(self, environment: Environment, second: Environment) -> list[Item]:
        """Check `make_task`, and return the items that it made, or no items if it failed."""
        if any(fault.code == "make_task" for fault in environment.problems):
            return []
        items = await self._make_items(environment)
        if items:
            await self._check_reproducible(items, second)
            self._check_variety(items, "make_task")
            self._check_length(items)
        return items

    async def _check_demonstrations(self, environment: Environment, second: Environment) -> None:
        plan = Plan(self._rules, weights={}, seed=0, steps=1, groups=ITEMS)
        source = "demonstrations" if environment.has_demonstrations else "make_task"
        with self.reporting_faults("demonstrations", "a demonstration could not be made"):
            demonstrations = await Demonstrations(environment, plan).batch(0)
            if environment.has_demonstrations:
                self._check_variety([demonstration.item for demonstration in demonstrations], source)
                if await Demonstrations(second, plan).batch(0) != demonstrations:
                    self._report("not_reproducible", f"demonstrations differed for one seed: {_USE_RNG}", source)
            needed = max(map(_estimate_demonstration_tokens, demonstrations))
            if needed > self._limits.context_tokens:
                message = f"a demonstration takes about {needed} tokens, and the context is "
                self._report("task_too_long", f"{message}{self._limits.context_tokens}: shorten it", source)

    def _check_tool_signatures(self, found: Sequence[Tool]) -> bool:
        problems_before = len(self.problems)
        wanted = {tool.name: tool for tool in self._rules.tools}
        given = {tool.name: tool for tool in found}
        for name, tool in wanted.items():
            if name not in given:
                self._report("tool_interface", f"TOOLS lacks {tool.signature}")
            elif given[name].parameters != tool.parameters:
                self._report("tool_interface", f"{given[name].signature} must be {tool.signature}", name)
        for name in sorted(given.keys() - wanted.keys()):
            message = f"the evaluation has no tool {name}; TOOLS must be [{', '.join(wanted)}]"
            self._report("tool_interface", message, name)
        return len(self.problems) == problems_before

    async def _make_item(self, environment: Environment, seed: int) -> Item | None:
        with self.reporting_faults("make_task", "make_task failed"):
            return await environment.make_task(seed, seed / (ITEMS - 1))
        return None

    async def _make_items(self, environment: Environment) -> list[Item]:
        """Return the item of each seed, or no items if one of them fails."""
        items = []
        for seed in range(ITEMS):
            item = await self._make_item(environment, seed)
            if item is None:
                return []
            items.append(item)
        return items

    async def _check_reproducible(self, items: Sequence[Item], second: Environment) -> None:
        # Another process and another order reveal items that depend on anything but their seed.
        for seed in reversed(_SEEDS_CHECKED_CLOSELY):
            if await self._make_item(second, seed) not in (None, items[seed]):
                message = f"make_task gave different tasks for one seed: {_USE_RNG}"
                self._report("not_reproducible", message, "make_task")

    def _check_variety(self, items: Sequence[Item], source: str) -> None:
        # The model cannot see a field that no tool reads, so such a field adds no variety.
        shown = [(item["prompt"], item.get(EARLIER_MESSAGES)) for item in items]
        visible = items if self._samples.tools_read_the_item else shown
        distinct = len(set(map(digest, visible)))
        if distinct < FEWEST_DISTINCT_ITEMS:
            message = f"only {distinct} of {ITEMS} tasks differ, and {FEWEST_DISTINCT_ITEMS} must"
            self._report("tasks_alike", f"{message}: vary the prompt with rng", source)

    def _check_length(self, items: Sequence[Item]) -> None:
        longest_reply = max(self._settings.for_stage(stage).max_tokens for stage in self._settings.stages)
        needed = max(_estimate_prompt_tokens(self._rules, item["prompt"]) for item in items) + longest_reply
        if needed > self._limits.context_tokens:
            message = f"a prompt and one reply take about {needed} tokens, and the context is "
            message += f"{self._limits.context_tokens}: shorten the prompt or system_prompt"
            self._report("task_too_long", message, "make_task")

    async def _check_tool_call(self, environment: Environment, item: Item, call: Call) -> None:
        shown = DIALECTS["compact"].write(ToolCall(call.name, call.arguments), self._rules.tools)
        with self.reporting_faults("tool_failed", f"{shown} failed"):
            state = await environment.start_rollout(item)
            try:
                reply = await state.call_tool(call.name, call.arguments)
            except ToolError as error:
                reply = error.reply
            await state.discard()
            if state.raised:
                raise state.raised[0]
            if reply.lower().startswith("error"):
                self._report("tool_failed", f"{shown} failed: {reply[:200]}", call.name)

    async def _check_rubric(self, environment: Environment, items: Sequence[Item], stage: JobSettings) -> None:
        """Check that the rubric scores right, empty and wrong rollouts without raising, and prefers the right ones."""
        invalid_calls = [(tool.name, {"?": ""}) for tool in self._rules.tools[:1]]
        right: list[Scored] = []
        empty: list[Scored] = []
        wrong: dict[str, list[Scored]] = defaultdict(list)

        async def replay(item: Item, solution: Solution, description: str) -> list[Scored]:
            rules = replace(self._rules, max_turns=len(solution[0]) + 1)
            with self.reporting_faults("rubric_raises", f"the rubric failed on a rollout with {description}"):
                return [await play(environment, item, Replay(solution, rules), rules, stage.rubric)]
            return []

        for item in items:
            if not environment.has_solve and "answer" not in item:  # Only the rubric's robustness can be checked.
                await replay(item, ([], None), "an empty reply")
                await replay(item, (self._samples.example_calls, "no idea"), "the answer 'no idea'")
                continue
            solution = await self._solution(environment, item)
            if solution is None:
                return
            right += await replay(item, solution, "the right answer")
            empty += await replay(item, ([], None), "an empty reply")
            for description, mistake in wrong_solutions(solution, item, items, invalid_calls).items():
                wrong[description] += await replay(item, mistake, description)
        if environment.has_solve and right:
            self._check_solutions(right)
        is_complete = len(right) == len(empty) == len(items)
        if is_complete and (problem := ranking_problem(right, empty, wrong, has_solve=environment.has_solve)):
            self._report(*problem, (environment.rubric or [""])[0])

    async def _solution(self, environment: Environment, item: Item) -> Solution | None:
        if not environment.has_solve:
            return self._samples.example_calls, str(item["answer"])
        with self.reporting_faults("solve", "solve failed"):
            return await environment.solve(item)
        return None

    def _check_solutions(self, rollouts: Sequence[Scored]) -> None:
        for scored in rollouts:
            if failed := next((call for call in scored.rollout.calls if call.error), None):
                where = scored.raised[0].line if scored.raised else "solve"
                self._report("tool_failed", f"a call of {failed.name} from solve failed: {failed.error}", where)
        fewest_turns = min(len(scored.rollout.calls) + 1 for scored in rollouts)
        # In the native dialect, one turn can hold all of the calls.
        self.turns_needed = fewest_turns if self._rules.dialect == "compact" else min(fewest_turns, 2)

    def _report(self, code: str, message: str, where: int | str | None = None) -> None:
        """Add a problem at a line or a named function. A fault is reported once, however many rollouts meet it."""
        line = self._lines.get(where) if isinstance(where, str) else where
        for earlier in self.problems:
            if (earlier.code, earlier.line) == (code, line) and (line or earlier.message == message):
                return
        self.problems.append(Problem(code=code, message=message, file=self._code_file, line=line))


def _estimate_prompt_tokens(rules: Rules, prompt: str) -> int:
    """Estimate the length of a rollout's first prompt without a tokenizer. The estimate is high for English."""
    if rules.plain:
        return _estimate_tokens([rules.system, prompt])
    texts = [DIALECTS[rules.dialect].system(rules.system, rules.tools), prompt]
    if rules.dialect == "native":
        preamble = " ".join(["word"] * _NATIVE_TOOL_PREAMBLE_TOKENS)
        texts += [preamble, json.dumps([tool.schema() for tool in rules.tools])]
    elif rules.example:
        texts += [rules.example.prompt, rules.example.answer]
        for call in rules.example.calls:
            texts += [json.dumps(call.arguments), call.result]
    return _estimate_tokens(texts)


def _estimate_demonstration_tokens(demonstration: Demonstration) -> int:
    last = demonstration.exchanges[-1]
    return _estimate_tokens([*(message.get("content") or "" for message in last.messages), last.reply])


def _estimate_tokens(texts: Sequence[str]) -> int:
    return sum(len(_TOKEN.findall(text)) + _TOKENS_A_MESSAGE for text in texts)
