"""Which engine trains a shape, and how many runs at once.

A fast path earns its place on each device: it is used only if, in a trial, it agrees with
`reference` and is faster.
"""

from collections.abc import Iterator

from workunits.engines import supports
from workunits.spec.shape import Aid, EngineName, Shape
from workunits.training.method import Method
from workunits.training.trial import Trial, cut_down
from workunits.training.verdicts import Waiting, remembered_verdict

_STACKED_WIDTHS = {"cpu": (2, 8, 32), "cuda": (4, 16, 64, 256)}
_STACK_BYTES = {"cpu": 400_000_000, "cuda": 4_000_000_000}
_FUSED_WIDTH = 4  # Its runs take turns, and share only the trainer's overhead.
_CPU_STEP_FLOP = 4e9  # of a whole stack, so that a pause is noticed soon
_CLEAR_SPEEDUP = 4.0  # at which `fused` is taken without the cost of trying `stacked`


def candidates(shape: Shape, device: str) -> Iterator[Method]:
    """A GPU's aids are tried together and apart, so that each can fail alone."""
    if supports("fused", shape, device):
        yield Method(engine="fused")
    aids: list[tuple[Aid, ...]] = [()]
    if device != "cpu":
        recurrent = shape.network.kinds & {"gru", "lstm"}
        aids = (
            [("graphs", "cudnn"), ("cudnn",), ("graphs",), ()] if recurrent else [("graphs",), ()]
        )
    yield from (Method(engine="stacked", aids=own, device=device) for own in aids)


def trial_of(shape: Shape, method: Method) -> Trial:
    most = _most_runs(cut_down(shape), method)
    widths = _STACKED_WIDTHS[method.device] if method.engine == "stacked" else (_FUSED_WIDTH,)
    return Trial(shape=shape, method=method, widths=sorted({min(w, most) for w in widths}))


def choose(
    shape: Shape,
    device: str = "cpu",
    *,
    forced: EngineName | None = None,
    device_name: str = "",
    waiting: Waiting = lambda: None,
) -> Method:
    """A `forced` engine skips its trial, but gives way where it can't train the shape."""
    if forced is not None and supports(forced, shape, device):
        best = Method(engine=forced, device=device)
        width = {"fused": _FUSED_WIDTH, "stacked": _STACKED_WIDTHS[device][-1]}.get(forced, 1)
    else:
        best, width, speedup = Method(engine="reference", device=device), 1, 1.0
        for method in candidates(shape, device):
            verdict = remembered_verdict(trial_of(shape, method), device_name, waiting)
            if verdict.problem is None and verdict.speedup > speedup:
                best, width, speedup = method, verdict.width, verdict.speedup
                if method.engine == "fused" and speedup > _CLEAR_SPEEDUP:
                    break
    return best.model_copy(update={"width": min(width, _most_runs(shape, best))})


def _most_runs(shape: Shape, method: Method) -> int:
    most = _STACK_BYTES[method.device] // shape.run_bytes
    return max(
        1, min(most, int(_CPU_STEP_FLOP / shape.step_flop)) if method.device == "cpu" else most
    )
