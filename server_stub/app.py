"""The web application."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from server_stub.errors import RefusalError
from server_stub.routes import blobs, hosts, sweeps
from server_stub.routes.context import Server
from workunits.errors import InputError


def create_app(server: Server) -> FastAPI:
    # The interactive docs load scripts from elsewhere; /openapi.json stays.
    app = FastAPI(title="mlcrunch", version="1", docs_url=None, redoc_url=None)
    app.state.server = server
    for routes in (hosts, blobs, sweeps):
        app.include_router(routes.router)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(InputError)
    async def refuse(_: Request, error: InputError) -> JSONResponse:
        return _problem(error.status if isinstance(error, RefusalError) else 422, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return _problem(422, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")

    @app.exception_handler(ClientDisconnect)
    async def cut_off(_: Request, error: ClientDisconnect) -> JSONResponse:
        return _problem(408, "The upload was cut off.")

    @app.exception_handler(OSError)
    async def disk_trouble(_: Request, error: OSError) -> JSONResponse:
        return _problem(503, f"The server's disk has a problem: {error.strerror}.")

    return app


def _problem(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
