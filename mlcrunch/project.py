"""A server's project, its sweeps and their runs, as a researcher's program sees them."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from pydantic import PrivateAttr

from mlcrunch.preparation import Prepared, SweepSource, prepare
from mlcrunch.results import write_results
from workunits.errors import MlcrunchError
from workunits.files import write_whole
from workunits.wire.messages import RunPage, RunResult, Submission, Submitted, SweepProgress
from workunits.wire.transport import Transport, UnavailableError

if TYPE_CHECKING:
    from torch import nn

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 3600.0  # that `wait` sits out


class Project:
    def __init__(self, url: str, token: str) -> None:
        self._transport = Transport(url, token, patience_seconds=10)

    def submit(self, sweep: SweepSource) -> "Sweep":
        """Check and queue a sweep: a YAML file's path, or a dict of the same form.

        Submitting it again adds only the runs that are new.
        """
        with prepare(sweep) as prepared:
            return self._submit(prepared)[0]

    def sweep(self, name: str) -> "Sweep":
        """A sweep that was submitted before."""
        sweep = Sweep(self._transport, name)
        sweep.progress()
        return sweep

    def _submit(self, prepared: Prepared) -> tuple["Sweep", Submitted]:
        data, sweep = prepared.data, Sweep(self._transport, prepared.spec.name)
        submission = Submission(
            sweep=prepared.spec,
            dataset=self._transport.upload(data.dataset),
            test_dataset=data.test_dataset and self._transport.upload(data.test_dataset),
        )
        return sweep, self._transport.call("PUT", sweep._path, Submitted, submission)


class Sweep:
    def __init__(self, transport: Transport, name: str) -> None:
        self.name = name
        self._transport, self._path = transport, f"/v1/sweeps/{quote(name, safe='')}"

    def progress(self) -> SweepProgress:
        return self._transport.call("GET", self._path, SweepProgress)

    def wait(self, timeout: float | None = None) -> SweepProgress:
        """Wait until every run has ended, or raise `TimeoutError` after `timeout` seconds."""
        began = time.monotonic()
        for progress in self._watch():
            if progress is not None and not progress.unfinished:
                return progress
            if timeout is not None and time.monotonic() - began >= timeout:
                break
        raise TimeoutError(f"Sweep '{self.name}' is unfinished after {timeout} seconds.")

    def _watch(self) -> Iterator[SweepProgress | None]:
        """The progress, again and again; None while the server is away."""
        heard_at = time.monotonic()
        while True:
            try:
                yield self.progress()
                heard_at = time.monotonic()
            except UnavailableError:
                if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                    raise
                yield None
            time.sleep(_POLL_SECONDS)

    def runs(self) -> list["Run"]:
        return list(self._runs(curves=False))

    def best(self) -> "Run":
        """The finished run with the lowest validation loss. Test figures play no part."""
        scored = [(run.val_loss, run) for run in self.runs() if run.val_loss is not None]
        if not scored:
            raise MlcrunchError(f"No run of sweep '{self.name}' is done.")
        return min(scored, key=lambda pair: pair[0])[1]

    def download(self, folder: str | os.PathLike[str]) -> list["Run"]:
        """Write the results so far into a folder, and return the runs."""
        runs = list(self._runs(curves=True))
        write_results(Path(folder), self.progress(), runs, self._weights)
        return runs

    def _runs(self, *, curves: bool) -> Iterator["Run"]:
        after: int | None = 0
        while after is not None:
            query = {"after": after, "curves": curves}
            page = self._transport.call("GET", f"{self._path}/runs", RunPage, query=query)
            for result in page.runs:
                run = Run.model_construct(**dict(result))
                run._sweep = self
                yield run
            after = page.next

    def _weights(self, run: str) -> bytes:
        return self._transport.fetch(f"{self._path}/runs/{run}/weights")


class Run(RunResult):
    """One network of a sweep. Its attributes are the columns of results.csv."""

    _sweep: Sweep = PrivateAttr()

    def load_model(self) -> "nn.Module":
        from mlcrunch.models import load_model  # Nothing else here needs torch.

        with tempfile.TemporaryDirectory(prefix="mlcrunch-") as folder:
            path = Path(folder) / "weights.safetensors"
            write_whole(path, self._sweep._weights(self.run), durable=False)
            return load_model(path)
