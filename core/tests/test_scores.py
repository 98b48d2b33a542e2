import random

import pytest

import trainwright as tw
from trainwright.interval import paired_interval
from trainwright.rollout.digest import digest
from trainwright.tasks.splits import SPLITS, draw

FAMILY = tw.Registry().get("task_family", "calc_chain")()


class Few(type(FAMILY)):
    def item(self, level, rng):
        return {"prompt": str(rng.randrange(90))}

    def example(self, level):
        return {"prompt": "0"}


def prompts(split, count=200, seed="a", family=FAMILY):
    return [item["prompt"] for item in draw(family, "tiny", split, count, seed)]


def test_items_repeat_from_their_seed_and_more_only_adds_to_them():
    assert prompts("hidden")[:50] == prompts("hidden", 50)


def test_neighbouring_seeds_give_unrelated_items():
    assert len(set(prompts("hidden", seed="42")) & set(prompts("hidden", seed="43"))) <= 2


def test_splits_share_no_content_even_when_it_is_scarce():
    everything = [prompt for split in SPLITS for prompt in prompts(split, 20, family=Few())]
    assert len(set(everything) - {"0"}) == 60


def test_too_few_items_is_an_error():
    with pytest.raises(tw.ConfigError, match="lower eval_items"):
        prompts("hidden", 60, family=Few())


def test_the_hash_behind_every_stored_key_is_plain_hmac():
    # printf '["a",1]' | openssl dgst -sha256 -hmac k
    assert digest("a", 1, key="k") == "b8a849d932b4b275ca41d319c7b899da0c3088673690cd26cae64035e55eda76"


@pytest.mark.parametrize("count, fixed, broken", [(128, 0.3, 0.05), (128, 0.01, 0.0), (32, 0.1, 0.1), (64, 0.9, 0.0)])
def test_the_interval_covers_the_true_uplift(count, fixed, broken):
    rng, covered, trials = random.Random(0), 0, 2000
    for _ in range(trials):
        pairs = rng.choices([(1, 0), (0, 1), (1, 1)], [fixed, broken, 1 - fixed - broken], k=count)
        low, high = paired_interval(*zip(*pairs, strict=True))
        covered += low <= fixed - broken <= high
    assert covered / trials >= 0.935  # 95%, less three standard errors of the simulation.


def test_the_interval_is_paired_and_never_a_point():
    before = [0, 1] * 64
    low, high = paired_interval(before, before)
    assert -0.02 < low < 0 < high < 0.02
    assert paired_interval(before[::-1], before)[1] > 0.15
