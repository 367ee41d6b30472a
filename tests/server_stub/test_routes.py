import dataclasses

import h5py
import numpy as np
import pytest
import requests
import torch
from sqlalchemy import select

from mlcrunch import InputError, Project
from server_stub.ledger import leases
from server_stub.storage.tables import SweepRow
from server_stub.worker.scorer import Scorer
from tests.support.builders import blobs_sweep
from tests.support.hosting import Borrowed
from tests.support.programs import read_csv
from workunits.spec.shape import FEATURES
from workunits.wire.messages import Fault, Grant, Joined, JoinRequest, SweepProgress
from workunits.wire.transport import RefusedError, Transport


@pytest.fixture
def sweep(live, tmp_path):
    return live.project.submit(blobs_sweep(tmp_path))


def score_all(live):
    scorer = Scorer(live.storage)
    while scorer.score_some():
        pass


def test_joining_needs_the_invite_and_may_be_repeated(live):
    def join(invite):
        request = JoinRequest(invite=invite, token="t" * 40, name="n")
        return Transport(live.url).call("POST", "/v1/hosts", Joined, request)

    with pytest.raises(RefusedError, match="does not know this invite"):
        join("wrong")
    assert join(live.invite) == join(live.invite)


def test_tokens_open_only_their_own_doors(live, sweep):
    with pytest.raises(InputError, match="does not know this token"):
        Project(live.url, "wrong").sweep("blobs")
    with pytest.raises(RefusedError, match="a host's token"):
        live.host().call("GET", "/v1/sweeps/blobs", SweepProgress)
    lease, _ = live.lease(live.host())
    with pytest.raises(RefusedError, match="has no lease"):
        live.host().fetch(f"/v1/leases/{lease}/unit")


def test_a_host_gets_its_dataset_in_ranges_and_never_the_test_data(live, sweep):
    host = live.host()
    with live.storage.database.reading() as session:
        row = session.scalars(select(SweepRow)).one()

    def get(sha256):
        headers = host.headers | {"Range": "bytes=1-3"}
        return requests.get(f"{live.url}/v1/blobs/{sha256}", headers=headers, timeout=10)

    assert get(row.dataset).status_code == 403
    live.lease(host)
    assert (get(row.dataset).status_code, get(row.dataset).content) == (206, b"HDF")
    assert get(row.test_dataset).status_code == 403


def test_an_upload_must_match_its_hash_and_its_lease(live, sweep):
    host = live.host()
    lease, _ = live.lease(host)

    def put(body, **query):
        url = f"{live.url}/v1/blobs/{'0' * 64}"
        return requests.put(url, body, params=query, headers=host.headers, timeout=10).status_code

    assert [put(b"x"), put(b"x", lease=lease), put(b"x" * 20_000, lease=lease)] == [403, 408, 413]
    assert list((live.folder / "blobs/00").iterdir()) == []


def test_the_figures_are_the_servers_own_and_the_weights_reproduce_them(live, sweep, tmp_path):
    work = Borrowed(live, live.host())
    states = work.train()
    for state in states.values():
        state.curve[:, 1] = 1e-9  # The host flatters itself.
    assert work.report(states) == 4
    assert sweep.progress().runs == {"running": 4}
    score_all(live)

    best = sweep.best()
    assert 1e-4 < best.val_loss == min(run.val_loss for run in sweep.runs())
    with h5py.File(tmp_path / "blobs.h5") as file, torch.no_grad():
        logits = best.load_model()(torch.tensor(file["test_x"][:], dtype=torch.float32))
        labels = torch.tensor(file["test_y"][:])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert best.test_loss == pytest.approx(loss, rel=1e-3)
    assert best.test_accuracy == (logits.argmax(1) == labels).sum().item() / 60


def test_a_run_goes_on_across_hosts_as_if_it_had_never_moved(live, sweep, tmp_path):
    first = Borrowed(live, live.host())
    assert first.report(first.train(budget_seconds=0)) == 4
    assert {(run.status, run.epochs_trained) for run in sweep.runs()} == {("waiting", 1)}
    sweep.download(tmp_path / "early")
    assert len(read_csv(tmp_path / "early/curves.csv")) == 4

    live.now += 1000
    second = Borrowed(live, live.host())
    moved, undisturbed = second.train(), first.train()
    assert second.report(moved) == 4
    for key, state in undisturbed.items():
        assert np.array_equal(moved[key].weights, state.weights)


def test_an_expired_lease_is_reissued_and_the_first_report_wins(live, sweep):
    slow = Borrowed(live, live.host())
    other = live.host()
    assert not isinstance(live.lease(other)[1], Grant)
    live.now += leases.LEASE_SECONDS + 1
    quick = Borrowed(live, other)
    assert quick.unit.runs == slow.unit.runs
    assert (slow.report(slow.train()), quick.report(quick.train())) == (4, 0)


def test_a_restart_forgives_the_time_that_the_server_was_down(live, sweep):
    live.lease(live.host())
    live.now += 3600
    with live.storage.database.writing() as session:
        leases.forgive_outage(session, live.now, leases.LEASE_SECONDS)
    assert not isinstance(live.lease(live.host())[1], Grant)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: dataclasses.replace(s, weights=s.weights[:-1]),
        lambda s: dataclasses.replace(s, weights=s.weights * np.nan),
        lambda s: dataclasses.replace(s, step=s.step + 1),
        lambda s: dataclasses.replace(s, curve=s.curve[:1]),
    ],
)
def test_unsound_states_count_for_nothing_and_the_runs_wait_again(live, sweep, change):
    work = Borrowed(live, live.host())
    assert work.report({key: change(state) for key, state in work.train().items()}) == 0
    assert sweep.progress().runs == {"waiting": 4}


@pytest.mark.parametrize(("owner", "status"), [("run", "failed"), ("host", "waiting")])
def test_only_its_own_faults_fail_a_run(live, sweep, owner, status):
    host = live.host()
    for _ in range(3):
        Borrowed(live, host).report(fault=Fault.of(owner, "=boom"))
    assert sweep.progress().runs == {status: 4}


def test_a_lost_file_fails_only_the_runs_that_needed_it(live, sweep):
    host = live.host()
    for work in [Borrowed(live, host, pipelines=2) for _ in range(2)]:
        work.report(work.train())
    lost = host.upload(work.folder / "upload", {"lease": work.id})
    live.storage.blobs.path(lost).unlink()
    score_all(live)
    assert sweep.progress().runs == {"done": 2, "failed": 2}


def test_a_repeat_adds_nothing_a_wider_sweep_the_new_runs_and_another_is_refused(
    live, sweep, tmp_path
):
    assert live.project.submit(blobs_sweep(tmp_path)).progress().runs == {"waiting": 4}
    assert live.project.submit(blobs_sweep(tmp_path, seeds=3)).progress().runs == {"waiting": 6}
    with pytest.raises(InputError, match=r"other `data`.*new name"):
        live.project.submit(blobs_sweep(tmp_path, rows=200))


def test_units_fit_the_hosts_time_features_and_fair_share(live, tmp_path):
    live.project.submit(blobs_sweep(tmp_path, seeds=20))
    host = live.host()
    assert not isinstance(live.lease(host, features=sorted(FEATURES - {"relu"}))[1], Grant)
    one = live.lease(host, flop_per_second=1)[1]
    assert one.runs == 1
    assert live.lease(host, seconds=3.5, flop_per_second=one.steps * one.step_flop)[1].runs == 3
    assert live.lease(host, pipelines=4)[1].runs == 10
