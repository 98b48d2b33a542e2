"""Tests that an exported model is useful without Trainwright: its card's code runs, and it has its tokenizer."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import trainwright as tw
from echo_model import LABELS, write_task
from stand_ins import SUBMIT, Script
from trainwright.rollout.call_formats import THINKING
from trainwright_improve import export_model, predict
from trainwright_improve.model_folder import read_manifest
from trainwright_improve.tokenizer_files import copy_tokenizer_files

EARLIER = [
    {"role": "system", "content": "You sort boxes."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
]
QUESTIONS = [
    *({"prompt": f"What is in box {number}?"} for number in (3, 8, 41, 77)),
    {"prompt": "Où est la boîte 5 ?"},
    {"prompt": "What is in box 9?", "earlier_messages": EARLIER},
    {"prompt": "What is in box 9?", "earlier_messages": EARLIER[1:]},
]
# This program runs each card as a reader would, from the card's folder. Importing Trainwright would raise ImportError.
RUN_CARDS = """
import contextlib, io, json, sys
sys.modules["trainwright"] = None
cards, questions = json.load(sys.stdin)
answers = {}
for folder, code in cards.items():
    names, answers[folder] = {}, []
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(code.replace('"Your question"', repr(questions[0]["prompt"])), names)
    for question in questions:
        try:
            answers[folder].append(names["answer"](question["prompt"], question.get("earlier_messages", ())))
        except ValueError:
            answers[folder].append(None)
assert not [name for name in sys.modules if name.startswith("trainwright_")]
print(json.dumps(answers))
"""


def card_code(folder):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    return code


@pytest.fixture
def base_model(toy):
    """Return a toy model that has a SentencePiece file, and suggests settings that would change greedy replies."""
    folder = Path(shutil.copytree(toy, "base")).resolve()
    # With embeddings of equal length and sharper logits, a short run of LoRA can teach the model any token.
    weights = load_file(folder / "model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = embeddings / (embeddings**2).sum(axis=1, keepdims=True) ** 0.5
    weights["model.norm.weight"] = weights["model.norm.weight"] * 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "tokenizer.model").write_bytes(b"\n\t\n\x05<unk>\x18\x02\n\x05\n\x01a\x18\x01")
    suggested = {"eos_token_id": [0, 2], "do_sample": True, "temperature": 2.0, "repetition_penalty": 3.0}
    (folder / "generation_config.json").write_text(json.dumps(suggested))
    return folder


async def train_and_export(kind, base_model, steps):
    """Train the toy model on a kind of data set, and export it into the folders "adapter" and "merged"."""
    write_task(kind, str(base_model), limits="max_tokens = 12")
    stage = f'method = "sft"\nsteps = {steps}\nbatch_size = 4\nlearning_rate = 0.01'
    job = f"base_model = {json.dumps(str(base_model))}\n[[stage]]\n{stage}\n"
    async with tw.Engine() as engine:
        agent = Script(("write_file", {"path": "job.toml", "content": job}), SUBMIT)
        episode = await engine.run_episode(engine.task("task.toml"), agent, 0)
        assert episode.status == "completed", (episode.error, agent.replies)
        export_model(engine, episode.id, Path("adapter"))
        export_model(engine, episode.id, Path("merged"), merged=True)


async def predicted(folder, questions):
    async with tw.Engine() as engine:
        return (await predict(engine, Path(folder), questions))["answers"]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "kind, steps, form, has_template",
    [
        ("labels", 1, "|".join(LABELS), True),
        ("text", 60, r"Box \d is full", False),
        ("worked number", 60, "7[01]", True),
    ],
    ids=["labels", "text without a chat template", "worked number"],
)
async def test_the_cards_code_gives_the_answers_of_predict_without_trainwright(
    base_model, kind, steps, form, has_template
):
    if not has_template:
        (base_model / "chat_template.jinja").unlink()
    await train_and_export(kind, base_model, steps)
    cards = {folder: card_code(folder) for folder in ("adapter", "merged")}
    program = [sys.executable, "-c", RUN_CARDS]
    ran = subprocess.run(program, input=json.dumps([cards, QUESTIONS]), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for folder, answers in json.loads(ran.stdout).items():
        for answer, expected in zip(answers, await predicted(folder, QUESTIONS), strict=True):
            # As the card says, its code may refuse a reply that does not end with a plain number.
            may_refuse = kind == "worked number" and not re.fullmatch(r"[^#]*#### [1-9][0-9]*", expected["reply"])
            assert answer == expected["answer"] or (may_refuse and answer is None), (folder, expected["reply"])
        # The untrained toy model writes noise, so this also shows that the card's code uses the trained weights.
        assert all(re.fullmatch(form, answer or "") for answer in answers[:4]), answers
    for name in ("tokenizer.model", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert Path("merged", name).read_bytes() == (base_model / name).read_bytes()


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_merged_model_answers_alone_and_takes_any_question_that_fits_its_own_context(base_model):
    await train_and_export("labels", base_model, steps=1)
    shutil.rmtree(base_model)
    task_context = read_manifest(Path("merged")).task.limits.context_tokens
    long, too_long = await predicted("merged", ["box " * (task_context + 10), "box " * 3000])
    assert long["answer"] in LABELS
    assert too_long["answer"] is None
    assert too_long["error"] == "the question is too long for the model's context of 2048 tokens"


PIECES = ["####", "#", " ", "\n", "0", "7", "12", "-", ".", ",", "/", "%", "$", "or", "Box", "{}", "[", "]", "٣"]


@pytest.mark.parametrize(
    "kind, reply, answer",
    [
        ("number", "-12.5", "-12.5"),
        ("worked number", "1 or 2 halves.\n#### 1 1/2", "1 1/2"),
        ("worked text", "Look it up.\n#### Box 7", "Box 7"),
        ("json", '{"box":"\\u00e9"}', '{"box": "é"}'),
    ],
)
async def test_the_cards_reader_agrees_with_the_family_or_refuses_the_reply(lab, kind, reply, answer):
    write_task(kind)
    episode = await lab.episode(Script(SUBMIT))
    async with lab.engine() as engine:
        export_model(engine, episode.id, Path("model"))
        family = engine.family(episode.task)
    (reader,) = [node for node in ast.parse(card_code("model")).body if getattr(node, "name", "") == "read"]
    names = {"re": re, "json": json}
    exec(ast.unparse(reader), names)
    assert names["read"](reply) == family.read_answer(reply) == answer
    assert "It raises ValueError for any other reply" in Path("model/README.md").read_text()

    @given(
        st.sampled_from(["", "So 3.\n#### "]), st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
    )
    @example("#### 7\n", "#### 12")
    @example("#### ", "7.50")
    @example("#### ", "-0")
    @example("3 or 4 ####\n", "7")
    def check(start, end):
        text = (start + end).strip()
        try:
            read = names["read"](text)
        except ValueError:
            return
        assert read == family.read_answer(text)

    check()


async def test_the_card_removes_thinking_as_evaluation_does(lab):
    write_task("text")
    async with lab.engine() as engine:
        export_model(engine, (await lab.episode(Script(SUBMIT))).id, Path("model"))
    assert f"thinking = r'{THINKING}'" in card_code("model")


async def test_a_card_says_so_if_only_the_family_can_read_the_answer(lab):
    write_task("worked labels")
    async with lab.engine() as engine:
        export_model(engine, (await lab.episode(Script(SUBMIT))).id, Path("model"))
    assert "**not the answer of `predict`**" in Path("model/README.md").read_text()


def test_every_tokenizer_file_is_copied_as_a_real_file_and_no_weights_are():
    names = {"spiece.model", "tokenizer.model.v3", "vocab.json", "merges.txt", "additional_chat_templates/a.jinja"}
    Path("base/additional_chat_templates").mkdir(parents=True)
    Path("blob").write_text("from the base")
    for name in (*names, "config.json", "model.safetensors"):
        Path("base", name).symlink_to(Path("blob").resolve())  # The Hugging Face cache holds such links.
    Path("model").mkdir()
    Path("model/vocab.json").write_text("saved with the weights")

    copy_tokenizer_files(Path("base"), Path("model"), overwrite=False)
    copied = [path for path in Path("model").rglob("*") if path.is_file() and not path.is_symlink()]
    assert {path.relative_to("model").as_posix() for path in copied} == names
    assert Path("model/vocab.json").read_text() == "saved with the weights"
    copy_tokenizer_files(Path("base"), Path("model"), overwrite=True)
    assert Path("model/vocab.json").read_text() == "from the base"
