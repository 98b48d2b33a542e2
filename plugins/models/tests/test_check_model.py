"""`check-model` corrects what it can, and names the cause of everything else."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainwright as tw
from chat_templates import CALLS, chat_template, tokenizer_with
from loopback import LoopbackServer
from trainwright_models import load_network
from trainwright_torch import TorchEvaluator

TOKENS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def model(toy):
    return Path(shutil.copytree(toy, "model")).resolve()


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def logits_of(folder):
    return load_network(tw.Model(name=str(folder), dialect="compact"), torch.float32).network(TOKENS).logits


def save_as_bin(folder, **extra):
    torch.save(load_file(folder / "model.safetensors") | extra, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_prefix(prefix):
    return lambda folder: edit_weights(folder, lambda weights: {prefix + name: weights[name] for name in weights})


@pytest.mark.parametrize(
    "change, fixes",
    [
        (lambda folder: None, []),
        (save_as_bin, []),
        (lambda folder: edit_weights(folder, lambda weights: weights | {"v_head.weight": torch.ones(1)}), []),
        (with_prefix("_orig_mod."), ["renamed_weights"]),
        (with_prefix("module._orig_mod."), ["renamed_weights"]),
    ],
    ids=["plain", "bin", "value head", "compiled", "distributed"],
)
def test_usable_weights_are_all_loaded(lab, toy, model, change, fixes):
    change(model)
    report = lab.json("check-model", model)
    assert (report["ok"], report["problems"], list(report["fixes"])) == (True, [], fixes)
    torch.testing.assert_close(logits_of(model), logits_of(toy))


def test_a_loaded_model_never_asks_the_hub_for_kernels(toy):
    assert not load_network(tw.Model(name=toy, dialect="compact"), "float32").network.use_kernels


class MakesAFile:
    def __reduce__(self):
        return open, ("made", "w")


def add_token(folder):
    tokenizer_with(chat_template(end="<turn_over>"), ["<turn_over>"]).save_pretrained(folder)


def remove_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


BROKEN = {
    "lacks 21 weights": with_prefix("policy."),
    "such as model.norm.weight": lambda folder: edit_weights(
        folder, lambda weights: {name: weights[name] for name in weights if name != "model.norm.weight"}
    ),
    "NaN": lambda folder: edit_weights(folder, lambda weights: weights | {"model.norm.weight": torch.ones(32) / 0}),
    "leaves no place": lambda folder: edit_config(folder, num_hidden_layers=1),
    "config.json asks for": lambda folder: edit_config(folder, intermediate_size=48),
    "missing or damaged": lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"),
    "more than tensors": lambda folder: save_as_bin(folder, code=MakesAFile()),
    "quantised with awq": lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
    "never runs a model's own code": lambda folder: edit_config(folder, model_type="home_made"),
    "not a causal language model": lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'),
    "does not fit its embeddings": add_token,
    "tokenizer": remove_tokenizer,
    "chat template failed": lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_model_is_refused_with_the_cause(lab, model, cause):
    BROKEN[cause](model)
    report = lab.json("check-model", model, code=1)
    assert not report["ok"] and cause in report["problems"][0]
    assert not Path("made").exists()


def test_a_broken_model_is_refused_before_any_request_is_queued(lab, model):
    with_prefix("policy.")(model)
    assert (
        "would be random"
        in lab.json("baselines", "--base-model", model, "--set", "evaluator.type=torch", code=2)["error"]
    )
    assert lab.engine().home.queue.counts() == {}


async def test_a_revision_is_checked_once_and_a_fix_changes_the_baselines_key(lab, model, monkeypatch):
    checks, check = [], TorchEvaluator.check_model
    monkeypatch.setattr(TorchEvaluator, "check_model", lambda *arguments: checks.append(1) or check(*arguments))

    async def pinned():
        async with lab.engine("evaluator.type=torch", f"base_model={model}") as engine:
            return await engine._services.baselines.pinned(engine.task().models[0])

    assert (
        (await pinned()).model_dump().keys() == (await pinned()).model_dump().keys() == {"name", "dialect", "revision"}
    )
    (model / "chat_template.jinja").write_text(chat_template(CALLS["olmo"], opening="<think>"))
    changed = (await pinned()).model_dump()
    assert (changed["fixes"], changed["call_format"], len(checks)) == (("no_thinking",), "olmo", 2)


@pytest.mark.parametrize("name", CALLS)
def test_the_call_format_is_the_one_that_reads_the_templates_own_calls(lab, model, name):
    (model / "chat_template.jinja").write_text(chat_template(CALLS[name]))
    report = lab.json("check-model", model)
    assert (report["dialect"], report["call_format"]) == ("native", name)


def test_a_model_whose_calls_no_format_reads_gets_the_compact_dialect_and_a_notice(lab, model):
    (model / "chat_template.jinja").write_text(chat_template("USE {{ call.name }} WITH {{ call.arguments }}"))
    assert "compact" in lab.json("check-model", model)["notes"][0]
    assert lab.engine(f"base_model={model}").task().models[0].dialect == "compact"


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json", "additional_chat_templates"])
def test_a_template_is_found_wherever_transformers_keeps_it(lab, model, place):
    source = chat_template(CALLS["lfm2"])
    if place == "additional_chat_templates":
        tokenizer_with({"default": chat_template(), "tool_use": source}).save_pretrained(model)
    else:
        (model / "chat_template.jinja").unlink()
        path = model / place
        named = [{"name": "default", "template": chat_template()}, {"name": "tool_use", "template": source}]
        keys = json.loads(path.read_text()) | {"chat_template": named} if path.exists() else {"chat_template": source}
        path.write_text(json.dumps(keys))
    assert lab.json("check-model", model)["call_format"] == "lfm2"


@pytest.fixture
def adapter(toy):
    network = transformers.AutoModelForCausalLM.from_pretrained(toy)
    adapted = peft.get_peft_model(network, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained("adapter")
    return Path("adapter").resolve(), adapted(TOKENS).logits


def test_an_adapter_is_merged_into_its_base_model(lab, toy, adapter):
    folder, expected = adapter
    assert list(lab.json("check-model", folder)["fixes"]) == ["merged_adapter"]
    torch.testing.assert_close(logits_of(folder), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits_of(toy), expected, atol=1e-2)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_whose_weights_do_not_fit_is_refused(lab, adapter):
    path = adapter[0] / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): tensor.clone() for name, tensor in load_file(path).items()}, path)
    assert "cannot be merged" in lab.json("check-model", adapter[0], code=1)["problems"][0]


class RefusingHub(LoopbackServer):
    def handle(self, request):
        return 401, {"error": "No."}, {"X-Error-Code": "GatedRepo" if "gated" in request.path else "RepoNotFound"}


@pytest.mark.slow
@pytest.mark.parametrize("name, advice", [("acme/gated", "Accept its licence"), ("acme/smoll", "Check the spelling")])
def test_a_name_that_the_hub_refuses_gets_advice(lab, monkeypatch, name, advice):
    with RefusingHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(lab.folder / "hf"))
        monkeypatch.setenv("HF_TOKEN", "")
        process = lab.spawn("baselines", "--base-model", name)
        error = json.loads(process.communicate()[0])["error"]
    assert process.returncode == 1 and advice in error and "HF_TOKEN" in error


def test_a_gguf_file_is_refused_by_name(lab):
    assert "quantised GGUF" in lab.json("check-model", "./model-q4.gguf", code=1)["problems"][0]
