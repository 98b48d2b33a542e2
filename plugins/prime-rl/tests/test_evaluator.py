"""Tests the `vllm` evaluator with a real tokenizer and real adapters, against a stand-in server."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

import trainwright as tw
from trainwright import testing
from trainwright_prime_rl import VllmEvaluator
from trainwright_torch.config import Runtime
from trainwright_torch.learner import Learner

HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture(scope="module")
def tokenizer(toy):
    return transformers.AutoTokenizer.from_pretrained(toy)


@pytest.fixture(autouse=True)
def replies(prime_rl, tokenizer):
    """Make the server answer "base" for the base model and "trained" for a trained one."""
    replies = {name: tokenizer.encode(f"answer({name})<|im_end|>") for name in ("base", "trained")}
    prime_rl.set_script(**replies)
    return replies


@pytest.fixture
def model(toy):
    return tw.Model(name=toy, dialect="compact")


@pytest.fixture
def adapter(model, folder):
    learner = Learner(model, Runtime(device="cpu"))
    learner.add_adapter(20, 32, 0)
    path = folder / "a=b, c"  # The short form of vLLM's --lora-modules cannot hold this name.
    learner.save_adapter(path)
    return path


async def ask(model, adapter=None, limits=None, **config):
    """Start the evaluator, and return the model's reply to one message."""
    evaluator = VllmEvaluator(VllmEvaluator.Config(**config))
    async with evaluator.serve(model, adapter, limits or tw.Limits()) as serving:
        return await serving.policy().act(HELLO, ())


async def test_the_base_model_is_sampled_greedily_on_one_gpu_and_the_server_stops(prime_rl, model, tokenizer):
    turn = await ask(model)
    assert (turn.text, turn.stop_reason) == ("answer(base)", "stop")
    (request,) = prime_rl.recorded("requests")
    (launch,) = prime_rl.recorded("vllm")
    assert request["temperature"] == 0
    assert tokenizer.decode(request["prompt"]).endswith("Hello.<|im_end|>\n<|im_start|>assistant\n")
    expected_variables = {"CUDA_VISIBLE_DEVICES": "0", "VLLM_BATCH_INVARIANT": "1", "VLLM_NO_USAGE_STATS": "1"}
    expected_variables |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_V2_MODEL_RUNNER": "0"}
    assert expected_variables.items() <= launch["environment"].items()
    assert not prime_rl.running_pids()


async def test_a_trained_adapter_or_whole_model_is_scored_instead_of_the_base_model(model, adapter, folder):
    assert (await ask(model, adapter)).text == "answer(trained)"
    whole_model = folder / "whole"
    shutil.copytree(model.name, whole_model)
    (whole_model / "trained").touch()
    assert (await ask(model, whole_model)).text == "answer(trained)"


async def test_an_adapter_whose_tensors_vllm_would_ignore_is_refused(prime_rl, model, adapter):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path)
    save_file({name.replace("layers.", "_orig_mod.layers."): tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(tw.InfrastructureFault, match="fits no layer"):
        await ask(model, adapter)
    assert not prime_rl.recorded("vllm")


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("no_adapter", "does not list the model"),
        ("busy", "status 1 .ValueError: Free memory"),
        ("die", "illegal memory access"),
        ("abort", "ended in abort"),
        ("hang", "did not start within 3 s"),
    ],
)
async def test_a_server_failure_is_an_infrastructure_fault(prime_rl, replies, model, adapter, fault, cause):
    prime_rl.set_script(**replies, fault=fault)
    with pytest.raises(tw.InfrastructureFault, match=cause):
        await ask(model, adapter, start_seconds=3 if fault == "hang" else 60)
    assert not prime_rl.running_pids()


async def test_a_reply_is_bounded_by_the_token_limit_and_by_the_context(prime_rl, model):
    turn = await ask(model, limits=tw.Limits(max_tokens=2))
    assert (turn.text, turn.stop_reason) == ("answer(", "length")
    for context_left, text in ((2, "answer("), (0, "")):
        truncated = await ask(model, limits=tw.Limits(context_tokens=len(turn.prompt_ids) + context_left))
        assert (truncated.text, truncated.stop_reason) == (text, "context")


async def choose(model, choices):
    async with VllmEvaluator().serve(model, None, tw.Limits()) as serving:
        return await serving.policy().choose(HELLO, choices)


async def test_a_choice_is_decoded_with_one_request_wherever_the_choices_differ(prime_rl, model, tokenizer):
    turn = await choose(model, ["answer me now", "answer", "card arrival"])
    assert (turn.text, turn.stop_reason) == ("answer", "stop")
    allowed = [
        {tokenizer.decode(token) for token in body["allowed_token_ids"]} for body in prime_rl.recorded("requests")
    ]
    assert allowed == [{"answer", "card"}, {" me", "<|im_end|>"}]


async def test_more_choices_than_vllm_allows_in_one_request_are_all_considered(model, tokenizer):
    words = [
        word for word in tokenizer.batch_decode([[token] for token in range(1000, 4000)]) if word.strip().isalpha()
    ]
    assert (await choose(model, [*words, "answer"])).text == "answer"


async def test_a_server_that_ignores_the_choices_is_an_infrastructure_fault(prime_rl, replies, model):
    prime_rl.set_script(**replies, fault="unrestricted")
    with pytest.raises(tw.InfrastructureFault, match="ignored allowed_token_ids"):
        await choose(model, ["yes", "no"])


def test_vllm_is_the_default_evaluator_only_for_the_prime_rl_trainer():
    assert tw.load_settings(overrides=["inner.type=prime-rl", "evaluator.concurrency=8"]).evaluator.type == "vllm"
    assert tw.load_settings(overrides=["inner.type=prime-rl", "evaluator.type=torch"]).evaluator.type == "torch"
    assert tw.load_settings().evaluator.type == "torch"


def test_a_baseline_sends_every_item_to_the_server_and_records_its_hardware(lab, prime_rl, toy):
    Path("task.toml").write_text(f"family = 'calc_chain'\neval_items = 40\nmodels = [{json.dumps(toy)}]")
    (baseline,) = lab.json("baselines", "--set", "evaluator.type=vllm")
    assert (baseline["score"], baseline["hardware"]) == (0, "NVIDIA A40, vllm 0.26.0, torch 2.11.0")
    assert len({str(request["prompt"]) for request in prime_rl.recorded("requests")}) == 40


@pytest.mark.slow
class TestConformance(testing.EvaluatorSuite):
    plugin = VllmEvaluator
    runs_the_model = False  # The comparison with llama.cpp shows that a real server decodes greedily.

    @pytest.fixture(autouse=True)
    def toy_model(self, model):
        self.model = model
