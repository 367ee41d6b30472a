"""The ways in which the server says no. Any other `InputError` is a 422."""

from workunits.errors import InputError


class RefusalError(InputError):
    status: int


class UnknownTokenError(RefusalError):
    status = 401


class ForbiddenError(RefusalError):
    status = 403


class NotFoundError(RefusalError):
    status = 404


class DamagedInTransitError(RefusalError):
    status = 408  # which clients repeat


class ConflictError(RefusalError):
    status = 409


class TooLargeError(RefusalError):
    status = 413


def refusal_of(status: int, problem: str) -> RefusalError:
    """One that a child process met."""
    refusal = RefusalError(problem)
    refusal.status = status
    return refusal
