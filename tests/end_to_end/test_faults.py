import pytest

from benchmarks.faults import FaultRun
from harness.programs import programs


@pytest.mark.slow
def test_nothing_is_lost_to_any_kind_of_fault():
    with programs() as owned:
        trial = FaultRun(owned, seed=1)
        trial.inject(count=2 * len(trial.faults))
        assert trial.finish() == []
