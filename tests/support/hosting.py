"""A host's side of one lease, step by step, against a live server."""

from tests.support.builders import method
from workunits.formats.dataset import read_dataset
from workunits.formats.state import encode_states, read_states
from workunits.formats.unit import read_unit
from workunits.training.trainer import Trainer
from workunits.wire.messages import Receipt, Report


class Borrowed:
    def __init__(self, live, host, **request):
        self.host, (self.id, self.grant) = host, live.lease(host, **request)
        self.folder = live.folder.parent / self.id
        self.folder.mkdir()
        (self.folder / "unit").write_bytes(host.fetch(f"/v1/leases/{self.id}/unit"))
        self.unit = read_unit(self.folder / "unit")
        for sha256 in (self.grant.dataset, *self.grant.starts):
            host.download(sha256, self.folder / sha256)

    def train(self, **options):
        starts = {}
        for key, sha256 in self.unit.starts.items():
            starts |= read_states(self.folder / sha256, [key])
        dataset = read_dataset(self.folder / self.grant.dataset)
        Trainer(self.unit, dataset, starts, self.folder / "states", method("stacked")).train(
            **options
        )
        return read_states(self.folder / "states")

    def report(self, states=None, fault=None):
        sha256 = None
        if states is not None:
            (self.folder / "upload").write_bytes(encode_states(states))
            sha256 = self.host.upload(self.folder / "upload", {"lease": self.id})
        report = Report(states=sha256, fault=fault)
        return self.host.call("PUT", f"/v1/leases/{self.id}/report", Receipt, report).accepted
