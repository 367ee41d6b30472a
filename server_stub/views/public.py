"""The pages that need no sign-in: the front page, and a host's own."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from server_stub.errors import NotFoundError
from server_stub.ledger import access, active_hosts
from server_stub.routes.context import TheServer
from server_stub.storage.tables import HostRow, SweepRow
from server_stub.views.account import Visitor
from server_stub.views.pages import Form, page
from workunits.quantities import read_number
from workunits.text import printable
from workunits.wire.messages import DeviceReport

router = APIRouter(include_in_schema=False)

_LEADERS, _MOST_CHARTS = 50, 16


@router.get("/")
def front(request: Request, server: TheServer, visitor: Visitor) -> Response:
    with server.storage.database.reading() as session:
        earning = select(HostRow).where(HostRow.credit_flop > 0, HostRow.blocked.is_(None))
        invite = access.find_invite(session, "")
        return page(
            "front",
            visitor,
            address=request.app.state.address or str(request.base_url).rstrip("/"),
            open=invite is not None and access.is_valid(invite, server.clock()),
            project=active_hosts.project_row(session),
            done=session.scalar(select(func.sum(SweepRow.done))) or 0,
            waiting=session.scalar(select(func.sum(SweepRow.waiting))) or 0,
            leaders=session.scalars(
                earning.order_by(HostRow.credit_flop.desc()).limit(_LEADERS)
            ).all(),
        )


def _host_at(session: Session, key: str) -> HostRow:
    host = session.scalar(select(HostRow).filter_by(page_hash=access.hash_secret(key)))
    if host is None:
        raise NotFoundError("There is no such page. `mlcrunch status` gives the link to yours.")
    return host


@router.get("/host/{key}")
def host_page(server: TheServer, key: str) -> Response:
    return _show_host(server, key)


def _show_host(server: TheServer, key: str, problem: str | None = None) -> Response:
    from workunits.reports.charts import throughput_curve  # Plotting is slow to import.

    with server.storage.database.reading() as session:
        host = _host_at(session, key)
        devices = [DeviceReport.model_validate(device) for device in host.devices[:_MOST_CHARTS]]
    charts = [d.throughputs and throughput_curve(d.throughputs, d.count) for d in devices]
    shown = {
        "devices": zip(devices, charts, strict=True),
        "age": max(0, server.clock() - host.seen_at),
    }
    return page("host", None, 422 if problem else 200, host=host, problem=problem, **shown)


@router.post("/host/{key}")
def change_host(server: TheServer, key: str, form: Form) -> Response:
    typed = form.get("utilization_factor", "").strip().lower()
    factor = read_number(typed)
    if typed not in ("", "auto") and not 0.001 <= (factor or 0) <= 1:
        return _show_host(server, key, "The factor must be `auto`, or between 0.001 and 1.")
    with server.storage.database.writing() as session:
        host = _host_at(session, key)
        host.utilization_factor = factor
        host.name = printable(form.get("name", "")).strip()[:200] or host.name
    return RedirectResponse(f"/host/{key}", 303)
