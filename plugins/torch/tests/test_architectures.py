"""Small random models of many families, compared with transformers' own replies, log-probabilities and gradients."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import trainwright as tw
from chat_templates import CALLS, chat_template
from dataset_tasks import numbered, write_rows
from learners import (
    FAMILIES,
    ON_THE_FAST_PATH,
    TEMPERATURE,
    make_learner,
    reference_logprobs,
    reference_network,
    relative_gradient_error,
    sample_conversations,
)
from stand_ins import SUBMIT, Script
from toy_models import make_toy
from trainwright_improve import export_model, predict
from trainwright_torch.completion import CompletionRequest
from trainwright_torch.logprobs import compute_logprobs
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler
from trainwright_torch.samples import samples_from_turns


@pytest.mark.parametrize(
    "family",
    [name if name in ("gemma3_text", "lfm2") else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
async def test_replies_logprobs_and_gradients_match_transformers(family, tmp_path):
    learner = make_learner(make_toy(tmp_path / family, family, **FAMILIES[family]))
    assert learner.uses_prefix_tree == (family in ON_THE_FAST_PATH)
    network = reference_network(learner)

    prompts = [list(range(100, 100 + length)) for length in (20, 3, 11, 20)]
    requests = [CompletionRequest(prompt, 4 + len(prompt) % 3, 0.0, frozenset()) for prompt in prompts]
    Sampler(learner).sample(requests)
    for request in requests:
        logits = network(torch.tensor([request.prompt + request.tokens])).logits[0]
        assert request.tokens == logits[len(request.prompt) - 1 : -1].argmax(-1).tolist()
        assert len(request.tokens) == request.max_tokens

    samples = [sample for turns in await sample_conversations(learner) for sample in samples_from_turns(turns, 1.0)]
    for sample, logprobs in zip(samples, compute_logprobs(learner, samples, TEMPERATURE), strict=True):
        expected = reference_logprobs(network, sample, TEMPERATURE)
        torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-4, rtol=0)
    assert await relative_gradient_error(learner) < 1e-3


async def test_the_general_path_keeps_to_the_choices_and_ignores_suggested_penalties(tmp_path):
    folder = make_toy(tmp_path / "toy", "mistral", sliding_window=8)
    messages = [{"role": "user", "content": "Which?"}]

    def policy():
        return SampledPolicy(Sampler(make_learner(folder)), temperature=0, max_tokens=12, context_tokens=99)

    plain = await policy().act(messages, ())
    transformers.GenerationConfig(eos_token_id=2, suppress_tokens=[plain.sampled_ids[0]]).save_pretrained(folder)
    assert await policy().act(messages, ()) == plain
    assert (await policy().choose(messages, ["red box", "blue box"])).text in ("red box", "blue box")


async def test_a_model_with_a_table_of_positions_stops_at_its_end(tmp_path):
    sampler = Sampler(make_learner(make_toy(tmp_path / "toy", "gpt2", n_positions=48)))
    policy = SampledPolicy(sampler, temperature=0, max_tokens=100, context_tokens=2048)
    turn = await policy.act([{"role": "user", "content": "Count."}], ())
    assert (turn.stop_reason, len(turn.prompt_ids + turn.sampled_ids)) == ("context", 48)


USER_CODE = '''
async def count(places: list[str], side: str | None = None) -> str:
    """Count."""
    return "COUNTED" if places == ["a"] else "nothing"

def solve(task):
    return [("count", {"places": ["a"]})], "72"

async def counted(task, rollout):
    return float(rollout.answer == "72" and [call.result for call in rollout.calls] == ["COUNTED"])
'''


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_hybrid_model_learns_its_own_call_format_and_can_be_the_start_of_another_job(tmp_path):
    template = chat_template(CALLS["olmo"], opening="<think>")
    base = make_toy(tmp_path / "toy", "lfm2", template, **FAMILIES["lfm2"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    # With embeddings of equal length and sharper logits, a short run of LoRA can teach the model any token.
    embeddings = network.get_input_embeddings().weight.data
    embeddings /= embeddings.norm(dim=1, keepdim=True).clamp(min=1e-6)
    network.model.embedding_norm.weight.data *= 4
    network.save_pretrained(base)
    Path("mine.py").write_text(USER_CODE)
    options = {"file": write_rows("rows.jsonl", numbered(["72"])), "code": "mine.py", "tools": ["count"]}
    task = {"family": "dataset", "eval_items": 4, "options": options | {"grader": "counted"}}
    Path("task.json").write_text(json.dumps(task))

    async def train(model, stage, folder):
        job = f"base_model = {json.dumps(model)}\n[[stage]]\nbatch_size = 4\n{stage}"
        async with tw.Engine(tw.Settings(base_model=model)) as engine:
            agent = Script(("write_file", {"path": "job.toml", "content": job}), SUBMIT)
            episode = await engine.run_episode(engine.task("task.json"), agent, 0)
            assert episode.status == "completed", (episode.error, agent.replies)
            export_model(engine, episode.id, Path(folder))
            (answer,) = (await predict(engine, Path(folder), ["question 99"]))["answers"]
            assert (answer["answer"], answer["calls"][0]["result"]) == ("72", "COUNTED")
            return episode

    first = await train(base, 'method = "sft"\nsteps = 200\nlearning_rate = 0.01', "first")
    assert (first.pre, first.post) == (0, 1)
    assert first.baselines[0].model.call_format == "olmo" and first.baselines[0].warning
    second = await train(str(Path("first").resolve()), 'method = "grpo"\nsteps = 1\ngroup_size = 2', "second")
    assert (second.pre, second.post) == (1, 1)
    assert Path("second/config.json").is_file()
