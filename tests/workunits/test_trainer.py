import dataclasses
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
from workunits.formats import marks
from workunits.formats.dataset import read_dataset, write_dataset
from workunits.formats.state import check_state, encode_states, read_states
from workunits.spec.shape import Run
from workunits.training.proof import retrace
from workunits.training.scoring import score
from workunits.training.trainer import Trainer, start_of

ENGINES = ["reference", "stacked", "fused"]
SHAPE = make_shape([{"linear": 6}, "relu", {"dropout": 0.3}, {"linear": "output"}])
RUNS, DATASET = make_runs(SHAPE), make_dataset(SHAPE)


def trainer(path, engine="stacked", width=2, unit=None, starts=None):
    """Its clock gains a second whenever it is read, so that every stretch is one step."""
    unit, clock = unit or make_unit(SHAPE, RUNS, marked=True), itertools.count().__next__
    return Trainer(unit, DATASET, starts or {}, path, method(engine, width), clock)


@pytest.mark.parametrize("engine", ENGINES)
def test_resumption_is_exact_wherever_training_pauses(tmp_path, engine):
    whole = Trainer(
        make_unit(SHAPE, RUNS, marked=True), DATASET, {}, tmp_path / "whole", method(engine, 2)
    )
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


@pytest.mark.parametrize("engine", ENGINES)
def test_patience_stops_a_run_and_keeps_its_best_epochs_weights(tmp_path, engine):
    shape = make_shape([{"linear": 40}, "relu", {"linear": "output"}], patience=3, epochs=200)
    runs, dataset = [Run.of(shape, seed, 0.03) for seed in range(3)], make_dataset(shape)
    assert Trainer(make_unit(shape, runs), dataset, {}, tmp_path / "c", method(engine)).train()
    for run, state in zip(
        runs, read_states(tmp_path / "c", [run.key for run in runs]).values(), strict=True
    ):
        check_state(state, shape)
        losses = state.val_losses(shape)
        assert len(losses) == losses.argmin() + 4 < 200
        stack = method("reference").open(
            shape, [run], [dataclasses.replace(state, weights=state.result)]
        )
        assert score(stack, shape, dataset.splits["validation"]).loss == pytest.approx(
            [losses.min()], 1e-4
        )


def test_a_target_loss_stops_a_run_at_once(tmp_path):
    shape = make_shape(target_loss=100)
    trainer(tmp_path / "c", unit=make_unit(shape, make_runs(shape))).train()
    assert {state.step for state in read_states(tmp_path / "c").values()} == {shape.epoch_steps}


@pytest.mark.parametrize("engine", ENGINES)
def test_data_left_in_its_file_trains_to_the_same_bits(tmp_path, engine):
    write_dataset(
        tmp_path / "d", DATASET.info, {split: [rows] for split, rows in DATASET.splits.items()}
    )
    for name, dataset in (("a", DATASET), ("b", read_dataset(tmp_path / "d", resident_bytes=0))):
        Trainer(make_unit(SHAPE, RUNS), dataset, {}, tmp_path / name, method(engine)).train()
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_marks_can_be_shown_again_after_changes_of_engine_and_stack(tmp_path):
    shape = make_shape(rows=300, batch_size=2, epochs=2)
    unit, dataset = make_unit(shape, make_runs(shape), marked=True), make_dataset(shape)
    for own in (method("stacked", 3), method("fused", 2), method("stacked", 2)):
        Trainer(unit, dataset, {}, tmp_path / "c", own).train(proceed=lambda steps: steps < 20)
    Trainer(unit, dataset, {}, tmp_path / "c", method("stacked", 1)).train()
    run, steps = unit.runs[1], [64, 128, 150, 214, 278, 300]
    state = read_states(tmp_path / "c")[run.key]
    assert len(state.legs) > 2
    assert [marks.step_of_mark(shape, count) for count in range(1, 7)] == steps
    shown = retrace(shape, run, start_of(unit, run, {}), state.legs, steps, dataset, "cpu")
    found = [[marks.fingerprint(s.weights), marks.fingerprint(s.moments)] for s in shown.values()]
    assert found == state.marks.tolist()
