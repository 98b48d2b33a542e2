"""Runs a compiled job under the real verifiers library, and compares it with Trainwright's own rollout loop.

Both get the same scripted replies. Trainwright's loop samples them through the `vllm` evaluator's policy.
"""

import asyncio
import contextlib
import json
import random
import shutil
import sys
import types
from dataclasses import replace

import openai
import pytest
import transformers
import uv

import trainwright as tw
from installing import ROOT, run
from recipes import recipe_of
from scripted_model import ScriptedModel
from toy_models import SMOL
from trainwright.jobs.training import TrainingContext
from trainwright.rollout.call_formats import parse_call
from trainwright.rollout.concurrency import run_blocking
from trainwright.rollout.dialects import DIALECTS
from trainwright.sandbox.host import Sandbox
from trainwright.sandbox.python_environment import PythonEnvironment
from trainwright_prime_rl import PrimeRlTrainer
from trainwright_prime_rl.completions import policy_factory
from trainwright_prime_rl.job_package import compile_job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LOCKED_RELEASE = "0.2.2.dev76"
RELEASES = {
    LOCKED_RELEASE: ["renderers==0.1.9.dev10", "transformers==5.6.2", "openai==2.38.0", "pydantic==2.13.4"],
    "0.4.0": [],
}
"""The verifiers releases to test, each with its pinned dependencies. The first matches prime-rl's lock file."""
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1", "PYTHONDONTWRITEBYTECODE": ""}
TASKS = {"compact": "unit_ladder:tiny", "native": "unit_ladder:standard"}
QWEN_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
RATE_CALL = '{"name": "rate", "arguments": {"unit": "blab"}}'
UNUSUAL_REPLIES = {
    "compact": ["", "No call.", "multiply(2)", "multiply(a, b)", "nothing(1)", "rate(blab)\nand more", " rate(é) "],
    "native": [
        "",
        f"<tool_call>{RATE_CALL}",
        "<tool_call>{'name': 'rate'}</tool_call>",
        '<tool_call>{"arguments": {}}</tool_call>',
        "<tool_call>[1]</tool_call> 12",
        f"First. <tool_call>{RATE_CALL}</tool_call> Then. <tool_call>oops</tool_call>"
        f"<tool_call>{RATE_CALL}</tool_call>",
        f"<think>Perhaps <tool_call>{RATE_CALL}</tool_call></think>\n\n12",
        f"<think>\nFirst the rate.\n</think>\n\n<tool_call>{RATE_CALL}</tool_call>",
        '<tool_call>{"name": "rate"}</tool_call>',
        '<tool_call>{"name": "rate", "arguments": null}</tool_call>',
        '<tool_call>{"name": "rate", "arguments": ["blab"]}</tool_call>',
        '<tool_call>{"name": "rate", "arguments": "{\\"unit\\": \\"é\\"}"}</tool_call>',
        '<tool_call>{"name": "multiply", "arguments": {"a": "2", "b": 1.5}}</tool_call>',
        '<tool_call>{"name": "nothing", "arguments": {}}</tool_call>',
    ],
}


PARSE_WITH_RENDERER = """
import json, sys, renderers, transformers
from verifiers.v1.clients.train import response_from_generate
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
renderer, messages = renderers.create_renderer(tokenizer, renderers.Qwen3RendererConfig(enable_thinking=False)), []
for text in json.load(open(sys.argv[2])):
    parsed = renderer.parse_response(tokenizer.encode(text + tokenizer.eos_token))
    result = {"content": parsed.content, "tool_calls": parsed.tool_calls, "finish_reason": "stop"}
    messages.append(response_from_generate(result, "model").message.model_dump())
print(json.dumps(messages))
"""


def pip_install(python, *arguments):
    run(uv.find_uv_bin(), "pip", "install", "--python", python, *arguments)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Install one release of verifiers in a new virtual environment."""
    folder = tmp_path_factory.mktemp("verifiers")
    run(uv.find_uv_bin(), "venv", "--python", sys.executable, folder)
    pip_install(folder / "bin/python", f"verifiers=={request.param}", *RELEASES[request.param])
    yield types.SimpleNamespace(version=request.param, python=folder / "bin/python")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Return a folder with a tokenizer for each dialect.

    `compact` is SmolLM2's tokenizer. `native` adds Qwen3's special tokens, and trl's copy of Qwen3's chat template.
    """
    folder = tmp_path_factory.mktemp("tokenizers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder / "compact")
    pip_install(sys.executable, "--no-deps", "--target", folder / "site", "trl==1.20.0")
    tokenizer.chat_template = (folder / "site/trl/chat_templates/qwen3.jinja").read_text("utf-8")
    tokenizer.add_tokens(QWEN_TOKENS)
    tokenizer.unk_token = None
    tokenizer.save_pretrained(folder / "native")
    return folder


def script_replies(environment, training):
    """Return the job's first items, and a dict from each item's prompt to the model's replies.

    The first five items cover the ways in which a rollout can end. Each later item begins with one unusual reply, and
    is then solved correctly.
    """
    rules = training.recipe.rules
    max_tokens = training.limits.max_tokens
    dialect = DIALECTS[rules.dialect]
    is_compact = rules.dialect == "compact"
    unusual_replies = UNUSUAL_REPLIES[rules.dialect]
    items = [item for step in range(8) for item in training.tasks(step)]
    scripts = {}
    for index, item in enumerate(items[: 5 + len(unusual_replies)]):
        solution, answer = run_blocking(environment.solve(item))
        calls = [dialect.write(tw.ToolCall(*call), rules.tools) for call in solution]
        right_answer = f"answer({answer})" if is_compact else answer
        wrong_answer = "answer(0)" if is_compact else "0"
        # This call almost reaches the token limit, so a few of them fill the context.
        padding = "1" * (max_tokens - 50)
        padded_call = f"{calls[0]}\n{padding}" if is_compact else f"{padding}\n{calls[0]}"
        variants = [
            [*calls, right_answer],
            [calls[0], wrong_answer],
            [calls[0]] * 99,  # Runs out of turns.
            ["1" * 2 * max_tokens],  # Exceeds the token limit.
            [padded_call] * 99,  # Fills the context.
        ]
        variants += [[reply, *calls, right_answer] for reply in unusual_replies]
        scripts[item["prompt"]] = variants[index]
    return items[: len(scripts)], scripts


async def play_with_trainwright(training, items, url, tokenizer_folder):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        new_policy = policy_factory(client, "scripted", tokenizer_folder, training.limits)
        return [await training.play(item, new_policy()) for item in items]


@pytest.fixture(params=TASKS)
def job(request, tokenizers, folder):
    """Yield a job, a scripted model, and the rollouts and prompts that Trainwright's own loop produced with them."""
    dialect, _, form = request.param.partition(" ")
    family, level = TASKS[dialect].split(":")
    (folder / "task.toml").write_text(f'family = "{family}"\nlevel = "{level}"\nenvironment = "{form or "python"}"')
    recipe = recipe_of("task.toml")
    bounds = {"max_tokens": 300, "context_tokens": 700 if dialect == "compact" else 1500}
    settings = recipe.settings.model_copy(update={"max_tokens": 300, "temperature": 0.75})
    recipe = recipe.model_copy(
        update={
            "limits": recipe.limits.model_copy(update=bounds),
            "job": recipe.job.model_copy(update={"settings": settings}),
        }
    )
    weights = tokenizers / dialect
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    (folder / "scratch").mkdir()
    with contextlib.closing(recipe.guest.open(recipe.job.files)) as environment:
        bench = TrainingContext(environment, folder / "scratch", folder / "logs", False, print, contextlib.nullcontext)
        training = tw.Training(recipe, bench)
        items, scripts = script_replies(environment, training)
        with ScriptedModel(tokenizer, scripts, bounds["context_tokens"]) as model:
            played = asyncio.run(play_with_trainwright(training, items, model.url, weights))
            prompts = dict(model.prompts)
            model.prompts.clear()
            model.temperatures.clear()
            yield types.SimpleNamespace(training=training, weights=weights, model=model, played=played, prompts=prompts)


def play_with_verifiers(release, job, config, mode, **variables):
    """Return a summary of each rollout. verifiers_driver.py describes the modes."""
    command = [ROOT / "tests/doubles/verifiers_driver.py", config, job.model.url, job.weights, len(job.played), mode]
    printed = run(release.python, "-P", *command, **OFFLINE_ENVIRONMENT, **variables)
    return json.loads(printed.splitlines()[-1])


def assert_the_same_rewards(traces, job):
    stop_reasons = {scored.rollout.stop_reason for scored in job.played}
    assert stop_reasons == {"answer", "no_answer", "max_turns", "max_tokens", "context"}
    assert len({scored.reward for scored in job.played}) > 3
    for trace, scored in zip(traces, job.played, strict=True):
        rollout = scored.rollout
        assert (trace["errors"], trace["answer"], trace["stop"]) == ([], rollout.answer, rollout.stop_reason), rollout
        assert trace["reward"] == pytest.approx(scored.reward), rollout
        rubric = {f"rubric/{name}": score for name, score in scored.scores.items()}
        assert trace["metrics"] == {"tool_errors": len(scored.raised), **rubric}, rollout
        assert trace["agent"] == "agent"  # prime-rl's metric keys contain this name.
    assert job.model.temperatures == {0.75}


def test_training_sees_the_evaluators_prompts_and_gives_the_same_rewards(release, job):
    compile_job(job.training, job.weights, 10_000)
    scratch = job.training.scratch
    mode = "served" if release.version == LOCKED_RELEASE else "tokens"
    traces = play_with_verifiers(release, job, scratch / "rl.toml", mode, PYTHONPATH=str(scratch))
    assert_the_same_rewards(traces, job)
    assert job.model.prompts == job.prompts
    for trace, scored in zip(traces, job.played, strict=True):
        assert trace["trained_on"] == [token for turn in scored.rollout.turns for token in turn.sampled_ids]
    assert not job.training.read_journal()


@pytest.mark.parametrize("release", [LOCKED_RELEASE], indirect=True)
@pytest.mark.parametrize("job", ["native verifiers"], indirect=True)
def test_a_native_verifiers_environment_runs_in_the_sandbox_with_prime_rls_own_release(release, job):
    compile_job(job.training, job.weights, 10_000)
    scratch = job.training.scratch
    traces = play_with_verifiers(release, job, scratch / "rl.toml", "served", PYTHONPATH=str(scratch))
    assert_the_same_rewards(traces, job)
    assert job.model.prompts == job.prompts


EARLIER_TURNS = """
make_bare_task = make_task

def make_task(*arguments):
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good morning."}]
    return {**make_bare_task(*arguments), "earlier_messages": [{"role": "system", "content": "Be brief."}, *earlier]}
"""


@pytest.mark.parametrize("dialect", TASKS)
def test_a_plain_reply_after_earlier_messages_is_trained_on_the_evaluators_prompt(release, tokenizers, folder, dialect):
    recipe = recipe_of(TASKS[dialect])
    files = recipe.job.files | {"environment.py": recipe.job.files["environment.py"] + EARLIER_TURNS}
    rules = replace(recipe.rules, plain=True, tools=(), example=None)
    recipe = recipe.model_copy(update={"job": recipe.job.model_copy(update={"files": files}), "rules": rules})
    weights = tokenizers / dialect
    with contextlib.closing(Sandbox(files, unsafe=False)) as sandbox:
        bench = TrainingContext(PythonEnvironment(sandbox), folder, folder, False, print, contextlib.nullcontext)
        training = tw.Training(recipe, bench)
        items = training.tasks(0)
        scripts = {item["prompt"]: [str(item["answer"])] for item in items}
        with ScriptedModel(transformers.AutoTokenizer.from_pretrained(weights), scripts, 2000) as model:
            played = asyncio.run(play_with_trainwright(training, items, model.url, weights))
            prompts = dict(model.prompts)
            model.prompts.clear()
            compile_job(training, weights, 10_000)
            job = types.SimpleNamespace(model=model, weights=weights, played=played)
            traces = play_with_verifiers(release, job, folder / "rl.toml", "tokens", PYTHONPATH=str(folder))
    assert model.prompts == prompts
    assert all("Be brief." in prompt and "Good morning." in prompt for (prompt,) in prompts.values())
    for trace, scored in zip(traces, played, strict=True):
        assert (trace["errors"], trace["answer"], trace["reward"]) == ([], scored.rollout.answer, scored.reward)
        assert trace["trained_on"] == list(scored.rollout.turns[0].sampled_ids)


def test_the_exported_package_gives_the_same_rewards_without_trainwright(release, job, folder):
    exported = folder / "exported"
    exported.mkdir()
    PrimeRlTrainer().export(job.training.recipe, exported)
    pip_install(release.python, "--no-deps", exported)
    shutil.rmtree(next(exported.glob("job_*")))
    assert_the_same_rewards(play_with_verifiers(release, job, exported / "rl.toml", "chat"), job)


@pytest.mark.parametrize("release", [LOCKED_RELEASE], indirect=True)
def test_random_replies_are_parsed_the_same_way_as_by_prime_rls_renderer(release, tokenizers, folder):
    rng = random.Random(0)
    pieces = [*QWEN_TOKENS, *UNUSUAL_REPLIES["native"], RATE_CALL, "\n", " ", "12", "é", "{", '"']
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(2000)]
    (folder / "texts.json").write_text(json.dumps(texts))
    printed = run(
        release.python, "-P", "-c", PARSE_WITH_RENDERER, tokenizers / "native", "texts.json", **OFFLINE_ENVIRONMENT
    )
    for text, message in zip(texts, json.loads(printed.splitlines()[-1]), strict=True):
        ours = DIALECTS["native"].read(tw.Turn(text), (), 0)
        calls = [parse_call(call["name"], call["arguments"]) for call in message["tool_calls"] or ()]
        our_calls = [(call.name, call.arguments, call.error) for call in ours.calls]
        assert our_calls == [(call.name, call.arguments, call.error) for call in calls], text
        # The compiled harness passes verifiers' reply through Trainwright's parser, so this test does the same.
        theirs = DIALECTS["native"].read(tw.Turn(message["content"] or "", tuple(calls)), (), 0).text
        # The renderer also cuts an answer at a tag that it only mentions, which Trainwright keeps.
        mentions_a_tag = "<tool_call>" in ours.text or "</think>" in ours.text
        assert theirs in ours.text if mentions_a_tag else theirs == ours.text, text
