import json
import os
import random
import subprocess
import sys

import pytest
import reasoning_gym
from reasoning_gym.factory import DATASETS

import trainwright as tw
from trainwright import testing
from trainwright_reasoning_gym import FAMILIES
from trainwright_reasoning_gym.generators import OFFERED, WITHHELD


class TestConformance(testing.FamilySuite):
    plugin = FAMILIES["chain_sum"]
    fewest_calls = 0

    @pytest.mark.xfail(reason="the library's scorer drops commas and gives partial credit", strict=True)
    def test_grading_refuses_a_list_of_answers(self, family, level, sample):
        super().test_grading_refuses_a_list_of_answers(family, level, sample)


def grade(family, item, answer):
    return family.grade(item, tw.Rollout(answer, "answer"))


def test_every_generator_is_offered_or_withheld_for_a_reason():
    withheld = [name for names in WITHHELD.values() for name in names]
    assert sorted([*OFFERED, *withheld]) == sorted(DATASETS)


@pytest.mark.parametrize("name", OFFERED)
@pytest.mark.slow
def test_the_right_answer_scores_1_and_a_reply_is_never_run_as_code(folder, name):
    family = FAMILIES[name]()
    item = json.loads(json.dumps(family.item("tiny", random.Random(0))))
    assert (grade(family, item, item["answer"]), grade(family, item, None)) == (1, 0)
    for reply in ("open('ran', 'w')", "[open('ran', 'w')]"):
        assert grade(family, item, reply) < 1
    assert not (folder / "ran").exists()


def test_a_withheld_scorer_does_run_a_reply_as_code(folder):
    dataset = reasoning_gym.create_dataset("spiral_matrix", seed=0, size=1)
    dataset.score_answer("[open('ran', 'w').close()]", dataset[0])
    assert (folder / "ran").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_generator_gives_the_same_items_in_another_process():
    code = (
        "import json, random; from trainwright_reasoning_gym import FAMILIES\n"
        "items = {n: [f().item('', random.Random(s)) for s in range(20)] for n, f in FAMILIES.items()}\n"
        "print('\\n' + json.dumps(items))  # One generator prints dots."
    )
    environments = [{**os.environ, "PYTHONHASHSEED": hash_seed} for hash_seed in ("1", "2")]
    runs = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) for env in environments]
    first, second = (json.loads(run.communicate()[0].splitlines()[-1]) for run in runs)
    assert [name for name in OFFERED if first[name] != second[name]] == []


def test_scores_come_from_the_librarys_scorer():
    family = FAMILIES["leg_counting"]()
    item = family.item("tiny", random.Random(0))
    dataset = reasoning_gym.create_dataset("leg_counting", seed=item["seed"])
    reply = f"about {item['answer']}"
    assert 0 < grade(family, item, reply) == dataset.score_answer(reply, dataset[0]) < 1


def test_an_episode_runs_and_a_task_file_sets_the_generators_options(lab):
    (lab.folder / "sums.toml").write_text("family = 'reasoning_gym/chain_sum'\n[options]\nmax_terms = 2")
    for task in ("reasoning_gym/chain_sum", "sums.toml"):
        episode = lab.json("run", "--task", task, "--provider", "simulator")
        assert (episode["status"], episode["task"]) == ("completed", "reasoning_gym/chain_sum:tiny")
    questions = json.loads((lab.folder / episode["path"] / "workspace/data/train.json").read_text())
    assert {len(question["prompt"].partition(":")[2].split()) for question in questions} == {4}


@pytest.mark.parametrize("option, cause", [("max_term = 2", "max_term"), ("min_terms = 0", "must be positive")])
def test_a_bad_option_is_a_config_error(lab, option, cause):
    (lab.folder / "sums.toml").write_text(f"family = 'reasoning_gym/chain_sum'\n[options]\n{option}")
    assert cause in lab.json("run", "--task", "sums.toml", code=2)["error"]


def test_a_mistyped_generator_gets_a_hint(lab):
    error = lab.json("run", "--task", "reasoning_gym/chain_sun", code=2)["error"]
    assert "did you mean reasoning_gym/chain_sum" in error
