"""The lease and segment rules, against a model that knows only: the first to extend a head wins."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, multiple, rule
from sqlalchemy import select

from server_stub.ledger import access, leases, scores, segments, sweeps
from server_stub.routes.context import Server
from server_stub.serving import prepare
from server_stub.storage import Storage
from server_stub.storage.tables import LeaseRow, RunRow, SegmentRow
from tests.support.builders import MLP
from tests.support.live import lease_request
from workunits.spec.data import DatasetInfo
from workunits.spec.expansion import expand
from workunits.spec.sweep import SweepSpec
from workunits.wire.messages import Fault, Heartbeat, JoinRequest, Submission

LEASE_SECONDS, STEPS, RUNS = 100, 4, 5
DATA = DatasetInfo(task="regression", input=(2,), output=(1,), rows={"train": 1})
SPEC = SweepSpec(name="s", task="regression", model=MLP, training={"epochs": STEPS}, seeds=RUNS)


@dataclass
class Loan:
    id: str
    host: int
    start: int
    keys: list[str]
    deadline: float
    steps_done: int = 0
    receipt: object = None


class LeaseRules(RuleBasedStateMachine):
    loans = Bundle("loans")

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        storage = Storage(Path(self.folder.name))
        _, invite = prepare(Path(self.folder.name), Server(storage))
        self.writing, self.close, self.now, self.count = (
            storage.database.writing,
            storage.database.close,
            0,
            0,
        )
        planned = expand(SPEC, DATA)
        with self.writing() as session:
            for name in "abc":
                access.join(session, JoinRequest(invite=invite, token=name * 32, name=name), 0)
            submission = Submission(sweep=SPEC, dataset="0" * 64)
            sweeps.add_runs(
                session, sweeps.register(session, 1, submission, DATA, None, 0), planned
            )
        self.chains = {plan.run.key: [] for plan in planned}  # (start, end, lease) of each winner
        self.ended, self.holder, self.failures = set(), {}, dict.fromkeys(self.chains, 0)

    def head(self, key):
        return self.chains[key][-1][1] if self.chains[key] else 0

    def extendable(self, loan):
        return [key for key in loan.keys if key not in self.ended and self.head(key) == loan.start]

    def ask(self, host, lease_id, width=RUNS):
        request = lease_request(stack_width=width)
        with self.writing() as session:
            row = leases.grant(session, host, lease_id, request, self.now, LEASE_SECONDS)
            return row and leases.unit_of(row)

    @rule(target=loans, host=st.integers(1, 3), width=st.integers(1, RUNS))
    def borrow(self, host, width):
        self.count += 1
        self.holder = {key: loan for key, loan in self.holder.items() if loan.deadline >= self.now}
        free = self.chains.keys() - self.ended - self.holder.keys()
        unit = self.ask(host, f"{self.count:032x}", width)
        assert (unit is not None) == bool(free)
        if unit is None:
            return multiple()
        keys = [run.key for run in unit.runs]
        loan = Loan(
            f"{self.count:032x}", host, unit.header.start_step, keys, self.now + LEASE_SECONDS
        )
        assert set(keys) <= free
        assert {self.head(key) for key in keys} == {loan.start}
        assert unit.starts == {key: self.chains[key][-1][2] for key in keys if loan.start}
        self.holder |= dict.fromkeys(keys, loan)
        return loan

    @rule(loan=loans)
    def repeat_the_request(self, loan):
        unit = self.ask(loan.host, loan.id)
        assert ([run.key for run in unit.runs], unit.header.start_step) == (loan.keys, loan.start)

    @rule(seconds=st.sampled_from([30, 80, 150]))
    def wait(self, seconds):
        self.now += seconds

    @rule(loan=loans, progress=st.booleans())
    def beat(self, loan, progress):
        steps_done = (loan.steps_done + progress) % 2
        with self.writing() as session:
            beat = Heartbeat(steps_done={loan.id: steps_done}, pipelines=1)
            reply = leases.heartbeat(session, loan.host, beat, self.now, LEASE_SECONDS)
        useful = loan.receipt is None and self.extendable(loan)
        assert reply.settled == ([] if useful else [loan.id])
        if useful and progress:
            loan.steps_done, loan.deadline = steps_done, self.now + LEASE_SECONDS
            self.holder = dict.fromkeys(useful, loan) | self.holder

    @rule(
        loan=loans,
        gains=st.lists(st.integers(0, STEPS), min_size=RUNS, max_size=RUNS),
        diverged=st.sampled_from([False, False, False, True]),
        owner=st.sampled_from([None, "run", "run", "host", "volunteer"]),
    )
    def report(self, loan, gains, diverged, owner):
        ends = {
            k: min(STEPS, loan.start + gain)
            for k, gain in zip(loan.keys, gains, strict=False)
            if gain
        }
        offered = {key: segments.Segment(end, loan.id, diverged) for key, end in ends.items()}
        with self.writing() as session:
            row = leases.find(session, loan.host, loan.id)
            receipt = segments.report(session, row, offered, owner and Fault.of(owner, "oops"))
        if loan.receipt is not None:
            assert receipt == loan.receipt
            return
        loan.receipt, winners = receipt, [key for key in self.extendable(loan) if key in ends]
        assert receipt.accepted == len(winners)
        for key in winners:
            self.chains[key].append((loan.start, ends[key], loan.id))
            self.holder.pop(key, None)
            if diverged or ends[key] == STEPS:
                self.ended.add(key)
        for key in [key for key, holder in self.holder.items() if holder is loan]:
            del self.holder[key]
            self.failures[key] += owner == "run"
            if self.failures[key] == segments.MAX_FAILURES:
                self.ended.add(key)

    @rule()
    def score(self):
        with self.writing() as session:
            for row in scores.unscored(session, 2):
                assert self.head(row.key) == STEPS
                scores.record(session, row.id, {"val_loss": 1.0})

    @invariant()
    def the_ledger_matches_the_model(self):
        with self.writing() as session:
            for run in session.scalars(select(RunRow)).all():
                chain = select(SegmentRow).filter_by(run_id=run.id).order_by(SegmentRow.start_step)
                stored = [(s.start_step, s.end_step, s.lease_id) for s in session.scalars(chain)]
                assert stored == self.chains[run.key]
                assert run.head_step == self.head(run.key)
                assert (run.stage not in ("waiting", "running")) == (run.key in self.ended)
                holder = self.holder.get(run.key)
                assert run.lease_id == (holder and holder.id)
                assert holder is None or session.get(LeaseRow, holder.id).stage == "open"

    def teardown(self):
        """Whatever has happened, one honest host can finish the sweep."""
        self.wait(2 * LEASE_SECONDS)
        while isinstance(loan := self.borrow(1, RUNS), Loan):
            self.report(loan, [STEPS] * RUNS, diverged=False, owner=None)
        self.the_ledger_matches_the_model()
        assert self.ended == self.chains.keys()
        self.close()
        self.folder.cleanup()


TestLeaseRules = LeaseRules.TestCase
TestLeaseRules.settings = settings(max_examples=40, stateful_step_count=30)
