"""The routes that researchers use."""

import math
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from sqlalchemy import select

from server_stub.errors import NotFoundError
from server_stub.ledger import sweeps
from server_stub.routes.context import Researcher, TheServer, small_file
from server_stub.storage.blobs import BlobStore
from server_stub.storage.tables import RunRow, ShapeRow
from server_stub.worker.describe import describe_datasets
from workunits.errors import InputError
from workunits.formats.state import State, read_states
from workunits.formats.weights import WeightsHeader, encode_weights
from workunits.spec.data import DatasetInfo
from workunits.spec.expansion import expand
from workunits.spec.shape import Shape
from workunits.wire.messages import RunPage, RunResult, Submission, Submitted, SweepProgress

_PAGE_RUNS = 1000

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"])
Name = Annotated[str, Path(max_length=100)]


@router.put("/{name}")
def submit(server: TheServer, owner: Researcher, name: Name, submission: Submission) -> Submitted:
    """Queue a sweep, after uploading its datasets. A repeat adds only the runs that are new."""
    if name != submission.sweep.name:
        raise InputError(f"The sweep is named '{submission.sweep.name}', not '{name}'.")
    data, test_data = _datasets(server.storage.blobs, submission)
    planned = expand(submission.sweep, data)
    with server.storage.database.writing() as session:
        sweep = sweeps.register(session, owner.id, submission, data, test_data, server.clock())
        return sweeps.add_runs(session, sweep, planned)


def _datasets(blobs: BlobStore, submission: Submission) -> tuple[DatasetInfo, DatasetInfo | None]:
    files = [blobs.path(name) for name in (submission.dataset, submission.test_dataset) if name]
    data, *tests = describe_datasets(files)
    if data.task != submission.sweep.task or set(data.rows) != {"train", "validation"}:
        raise InputError("The dataset must hold training and validation rows for the sweep's task.")
    for test in tests:
        if set(test.rows) != {"test"} or (test.input, test.output) != (data.input, data.output):
            raise InputError("The test dataset must hold test rows, shaped like the training rows.")
    return data, tests[0] if tests else None


@router.get("/{name}")
def progress(server: TheServer, owner: Researcher, name: Name) -> SweepProgress:
    with server.storage.database.reading() as session:
        return sweeps.progress(session, sweeps.find(session, owner.id, name))


@router.get("/{name}/runs")
def runs(
    server: TheServer,
    owner: Researcher,
    name: Name,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    curves: bool = False,
) -> RunPage:
    """A page of the sweep's runs, in the order of their submission."""
    with server.storage.database.reading() as session:
        sweep = sweeps.find(session, owner.id, name)
        page = select(RunRow).where(RunRow.sweep_id == sweep.id, RunRow.id > after)
        rows = session.scalars(page.order_by(RunRow.id).limit(_PAGE_RUNS)).all()
        shapes = {i: session.get_one(ShapeRow, i).shape for i in {row.shape_id for row in rows}}
    blobs = server.storage.blobs if curves else None
    return RunPage(
        runs=[_result(row, shapes[row.shape_id], blobs) for row in rows],
        next=rows[-1].id if len(rows) == _PAGE_RUNS else None,
    )


def _result(row: RunRow, shape: Shape, curves_from: BlobStore | None) -> RunResult:
    epochs = row.head_step // shape.epoch_steps
    curve = _head(curves_from, row).curve[:epochs].tolist() if curves_from and epochs else []
    return RunResult(
        run=row.key,
        status=sweeps.status_of(row.stage),
        seed=row.seed,
        parameters=row.parameters,
        epochs_trained=epochs,
        train_loss=row.train_loss,
        val_loss=row.val_loss,
        test_loss=row.test_loss,
        val_accuracy=row.val_accuracy,
        test_accuracy=row.test_accuracy,
        error=row.error,
        curve=[(_finite(train), _finite(val)) for train, val in curve],
    )


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


@router.get("/{name}/runs/{key}/weights", response_class=Response)
def weights(server: TheServer, owner: Researcher, name: Name, key: Name) -> Response:
    """The run's latest weights, as safetensors."""
    with server.storage.database.reading() as session:
        sweep = sweeps.find(session, owner.id, name)
        row = session.scalar(select(RunRow).filter_by(sweep_id=sweep.id, key=key))
        if row is None or row.head_states is None:
            raise NotFoundError(f"Sweep '{name}' has no weights for a run '{key}'.")
        header = WeightsHeader(network=row.shape_row.shape.network, classes=sweep.data["classes"])
    return small_file(encode_weights(header, _head(server.storage.blobs, row).weights))


def _head(blobs: BlobStore, row: RunRow) -> State:
    return read_states(blobs.path(str(row.head_states)), [row.key])[row.key]
