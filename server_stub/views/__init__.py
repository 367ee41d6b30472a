"""The web pages. They need no build step, no script and no outside asset."""

from server_stub.views import account, public

ROUTERS = (public.router, account.router)
