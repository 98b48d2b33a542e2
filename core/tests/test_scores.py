"""How the items of a split are drawn, and the confidence interval of an uplift."""

import random

import pytest

import trainwright as tw
from trainwright.tasks.splits import SPLITS, draw
from trainwright_calc_chain import CalcChain

FAMILY = CalcChain()


class SmallFamily(CalcChain):
    """A family with only 90 different items, one of which is its worked example."""

    def item(self, level, rng):
        return {"prompt": str(rng.randrange(90))}

    def example(self, level):
        return {"prompt": "0"}


def prompts(split, count=200, seed="a", family=FAMILY):
    return [item["prompt"] for item in draw(family, "tiny", split, count, seed)]


def test_a_larger_draw_from_the_same_seed_starts_with_the_same_items():
    assert prompts("hidden")[:50] == prompts("hidden", 50)


def test_neighbouring_seeds_give_unrelated_items():
    assert len(set(prompts("hidden", seed="42")) & set(prompts("hidden", seed="43"))) <= 2


def test_splits_share_no_content_even_when_a_family_has_few_items():
    everything = [prompt for split in SPLITS for prompt in prompts(split, 20, family=SmallFamily())]
    assert len(set(everything) - {"0"}) == 60


def test_asking_for_more_items_than_a_family_has_is_an_error():
    with pytest.raises(tw.ConfigError, match="lower eval_items"):
        prompts("hidden", 60, family=SmallFamily())


def test_the_hash_behind_every_stored_key_is_plain_hmac():
    # The expected value comes from: printf '["a",1]' | openssl dgst -sha256 -hmac k
    assert tw.digest("a", 1, key="k") == "b8a849d932b4b275ca41d319c7b899da0c3088673690cd26cae64035e55eda76"


@pytest.mark.parametrize("count, fixed, broken", [(128, 0.3, 0.05), (128, 0.01, 0.0), (32, 0.1, 0.1), (64, 0.9, 0.0)])
def test_the_interval_covers_the_true_uplift(count, fixed, broken):
    """`fixed` is the share of items that training makes right, and `broken` is the share that it makes wrong."""
    rng = random.Random(0)
    trials = 2000
    covered = 0
    for _ in range(trials):
        pairs = rng.choices([(1, 0), (0, 1), (1, 1)], [fixed, broken, 1 - fixed - broken], k=count)
        after, before = zip(*pairs, strict=True)
        low, high = tw.paired_interval(after, before)
        if low <= fixed - broken <= high:
            covered += 1
    assert covered / trials >= 0.935  # This is 95%, less three standard errors of the simulation.


def test_the_interval_uses_the_pairing_of_items_and_never_has_zero_width():
    before = [0, 1] * 64
    low, high = tw.paired_interval(before, before)
    assert (low, high) == pytest.approx((-3 / 130, 3 / 130))  # With a true change of 0.02, 8% of samples show none.
    assert tw.paired_interval(before[::-1], before)[1] > 0.15
