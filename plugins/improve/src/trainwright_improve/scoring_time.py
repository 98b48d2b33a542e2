"""Estimates how long scoring takes on this machine, so that enough of the time is kept for it."""

from dataclasses import dataclass

from trainwright import Result

SAMPLE_ITEMS = 32
"""The number of items on which the speed is first measured. No split is cut below this size."""
_SHARE_FOR_DEV_AND_HIDDEN = 0.25
_SHARE_FOR_UNTRAINED_TEST = 0.04
_MOST_SHARE_FOR_TEST = 0.6
_SECONDS_A_REQUEST = 5.0
_MARGIN = 1.25


@dataclass
class ScoringTime:
    """The speed of scoring, within a call that may take `total_seconds`. An unknown speed counts as instant."""

    total_seconds: float
    test_items: int
    """The size of the official test split, or 0 if the task has none."""
    seconds_an_item: float = 0.0

    def observe(self, result: Result | None) -> None:
        """Take the speed from the latest evaluation. A trained model often answers more briefly than its base."""
        if result and result.scores and result.eval_seconds and not result.simulated:
            self.seconds_an_item = result.eval_seconds / len(result.scores)

    def seconds_for(self, items: int) -> float:
        """Return the time to keep for one evaluation, with a margin."""
        return _SECONDS_A_REQUEST + _MARGIN * items * self.seconds_an_item if items else 0.0

    @property
    def test_fits(self) -> bool:
        """Whether scoring the test split would leave a useful share of the time for training."""
        return self.test_items * self.seconds_an_item <= _MOST_SHARE_FOR_TEST * self.total_seconds

    def final_seconds(self, eval_items: int) -> float:
        """Return the time to keep for scoring the chosen model, on the hidden split and if it fits the test split."""
        return self.seconds_for(eval_items) + (self.seconds_for(self.test_items) if self.test_fits else 0.0)

    def affordable_eval_items(self, wanted: int, models: int) -> int:
        """Return the size of the dev and hidden splits, given the baselines and about three further scores."""
        return self._affordable(wanted, _SHARE_FOR_DEV_AND_HIDDEN / (models + 3))

    def affordable_untrained_test_items(self) -> int:
        """Return on how many test items the untrained model can be scored for comparison."""
        return self._affordable(self.test_items, _SHARE_FOR_UNTRAINED_TEST)

    def _affordable(self, wanted: int, share: float) -> int:
        if not self.seconds_an_item:
            return wanted
        return min(wanted, max(SAMPLE_ITEMS, int(share * self.total_seconds / self.seconds_an_item)))
