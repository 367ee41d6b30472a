import itertools

import numpy as np
import pytest

from tests.support.builders import (
    fresh_stack,
    make_dataset,
    make_runs,
    make_shape,
    make_unit,
    method,
)
from workunits.formats.state import check_state, encode_states, read_states
from workunits.spec.shape import Run
from workunits.training.scoring import score
from workunits.training.trainer import Trainer

ENGINES = ["reference", "stacked"]
SHAPE = make_shape([{"linear": 6}, "relu", {"dropout": 0.3}, {"linear": "output"}])
RUNS, DATASET = make_runs(SHAPE), make_dataset(SHAPE)


def trainer(path, engine="stacked", width=2, unit=None, starts=None):
    """Its clock gains a second whenever it is read, so that every stretch is one step."""
    unit, clock = unit or make_unit(SHAPE, RUNS), itertools.count().__next__
    return Trainer(unit, DATASET, starts or {}, path, method(engine, width), clock)


@pytest.mark.parametrize("engine", ENGINES)
def test_resumption_is_exact_wherever_training_pauses(tmp_path, engine):
    whole = Trainer(make_unit(SHAPE, RUNS), DATASET, {}, tmp_path / "whole", method(engine, 2))
    assert whole.train()
    pauses = 0
    while not trainer(tmp_path / "paused", engine).train(proceed=lambda _: False):
        pauses += 1
    assert pauses == 2 * SHAPE.steps - 1
    assert (tmp_path / "paused").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_kill_loses_only_the_work_since_the_periodic_checkpoint(tmp_path):
    calls = itertools.count()

    def die_late(_):
        if next(calls) == 15:
            raise KeyboardInterrupt
        return True

    with pytest.raises(KeyboardInterrupt):
        trainer(tmp_path / "c").train(die_late)
    assert 2 * 8 <= trainer(tmp_path / "c").steps_done <= 2 * 15


def test_a_spent_budget_ends_the_unit_at_an_epochs_end_and_another_goes_on(tmp_path):
    assert trainer(tmp_path / "first").train(budget_seconds=0)
    states = read_states(tmp_path / "first")
    assert {key: s.step for key, s in states.items()} == {r.key: 7 for r in RUNS[:2]}

    trainer(tmp_path / "second", unit=make_unit(SHAPE, RUNS[:2], 7), starts=states).train()
    trainer(tmp_path / "whole", unit=make_unit(SHAPE, RUNS[:2])).train()
    assert (tmp_path / "second").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_diverged_run_is_a_result_and_its_neighbours_finish(tmp_path, engine):
    shape = SHAPE.model_copy(update={"optimizer": "sgd"})
    runs = [Run.of(shape, 0, 0.01), Run.of(shape, 1, 1e20)]
    assert trainer(tmp_path / "c", engine, unit=make_unit(shape, runs)).train()
    calm, wild = (read_states(tmp_path / "c")[run.key] for run in runs)
    assert (calm.step, calm.diverged, calm.finite) == (shape.steps, False, True)
    assert (wild.step, wild.diverged) == (shape.epoch_steps, True)
    for state in (calm, wild):
        check_state(state, shape)


def test_a_truncated_checkpoint_starts_the_unit_again(tmp_path):
    trainer(tmp_path / "c").train()
    whole = (tmp_path / "c").read_bytes()
    (tmp_path / "c").write_bytes(whole[:-9])
    again = trainer(tmp_path / "c")
    assert again.steps_done == 0
    again.train()
    assert encode_states(read_states(tmp_path / "c")) == whole


def test_an_epochs_loss_is_the_mean_over_its_rows(tmp_path):
    """With no learning, the batches' losses, the short one too, must add up to the whole set's."""
    shape = make_shape(optimizer="sgd")
    runs = [Run.of(shape, 0, lr=1e-30)]
    trainer(tmp_path / "c", unit=make_unit(shape, runs)).train()
    outputs = [
        fresh_stack("reference", shape, runs).predict(r.x)[0] for r in DATASET.splits.values()
    ]
    expected = [
        np.mean((o - r.y) ** 2) for o, r in zip(outputs, DATASET.splits.values(), strict=True)
    ]
    np.testing.assert_allclose(read_states(tmp_path / "c")[runs[0].key].curve[-1], expected, 1e-5)


def test_scores_of_a_classifier():
    class Fixed:
        def predict(self, x):
            return np.log([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]])

    shape = make_shape(task="classification")
    rows = make_dataset(shape).splits["train"][:2]
    rows.y[:] = [0, 1]
    scores = score(Fixed(), shape, rows)
    assert scores.loss == pytest.approx([-(np.log(0.5) + np.log(0.1)) / 2])
    assert scores.accuracy == [0.5]
