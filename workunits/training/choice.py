"""Chooses which engine trains a shape, and how many runs it trains at once.

On each device, an engine other than `reference` is used only if, in a trial, it agrees with
`reference`, gives the same bits twice, and is faster than the device's other engines.
"""

from collections.abc import Callable, Iterable, Iterator

from workunits.devices import Device, DeviceError, open_device
from workunits.engines.catalog import ENGINES, REFERENCE, Engine, engines_on, limits_of
from workunits.errors import MlcrunchError
from workunits.spec.limits import WorkLimits
from workunits.spec.shape import EngineName, Shape
from workunits.training.method import Method
from workunits.training.trial import Trial, TrialResult
from workunits.training.trial_results import UNHEARD, Waiter, remembered_result

Chooser = Callable[[Shape, EngineName | None], Method]  # It may be given an engine to force.


class DeclinedError(MlcrunchError):
    """The work is beyond the limits of every engine on the device."""

    def __init__(self, refusal: str, limits: WorkLimits) -> None:
        super().__init__(f"The device's only engine can't train this unit: {refusal}.")
        self.limits = limits


def _capable_engines(shape: Shape, device: Device, data_bytes: int) -> list[Engine]:
    return [e for e in engines_on(device) if not e.limits(device, shape).refusal(shape, data_bytes)]


def candidates(shape: Shape, device: Device, data_bytes: int = 0) -> Iterator[Method]:
    """Every engine but `reference` that can train the shape, with each set of its options."""
    for engine in _capable_engines(shape, device, data_bytes):
        if engine is not REFERENCE:
            for options in engine.option_sets(shape, device):
                yield Method(engine=engine.name, options=options, device=device.address)


def _most_runs(engine: Engine, shape: Shape, device: Device, memory_bytes: int | None) -> int:
    """A stack takes at most half of the memory that the device's context leaves."""
    most = engine.most_runs(shape, device)
    if memory_bytes is not None:
        most = min(most, (memory_bytes - device.context_bytes) // 2 // engine.run_bytes(shape))
    return max(1, most)


def trial_of(
    shape: Shape, method: Method, device: Device, memory_bytes: int | None = None
) -> Trial:
    """Only widths that the real work could have are tried.

    Their limit is rounded down to a power of two, so that few trials serve all limits.
    """
    engine = ENGINES[method.engine]
    most = 2 ** (_most_runs(engine, shape, device, memory_bytes).bit_length() - 1)
    widths = sorted({min(width, most) for width in engine.tried_widths(device)})
    # The process that waits for the trial keeps its own context meanwhile.
    left_bytes = None if memory_bytes is None else memory_bytes - device.context_bytes
    return Trial(shape=shape, method=method, widths=widths, memory_bytes=left_bytes)


def choose(
    shape: Shape,
    device: Device | None = None,
    *,
    data_bytes: int = 0,
    memory_bytes: int | None = None,
    forced: EngineName | None = None,
    waiter: Waiter = UNHEARD,
) -> Method:
    """Choose the engine, its options and its stack width for a shape.

    A `forced` engine is used without a trial, unless it can't train the shape.

    The device is the CPU by default.
    """
    device = device or open_device("cpu")
    limits = limits_of(device, shape)
    if refusal := limits.refusal(shape, data_bytes):
        raise DeclinedError(refusal, limits)
    if forced is not None and ENGINES[forced] in _capable_engines(shape, device, data_bytes):
        method, fastest_width = Method(engine=forced, device=device.address), None
    else:
        methods = candidates(shape, device, data_bytes)
        trials = (trial_of(shape, own, device, memory_bytes) for own in methods)
        method, fastest_width = _best_in_trials(trials, device, waiter)
    engine = ENGINES[method.engine]
    most = _most_runs(engine, shape, device, memory_bytes)
    return method.model_copy(update={"width": min(engine.width(device, fastest_width), most)})


def choose_for_each(shapes: Iterable[Shape], choose_one: Chooser) -> dict[str, Method]:
    """Each shape's method, by its key. If an engine mixes shapes, one trial serves their kin."""
    methods, engines = dict[str, Method](), dict[str, EngineName]()
    for shape in shapes:
        if shape.key not in methods:
            method = methods[shape.key] = choose_one(shape, engines.get(shape.kin))
            if ENGINES[method.engine].mixes_shapes:
                engines[shape.kin] = method.engine
    return methods


def _best_in_trials(trials: Iterable[Trial], device: Device, waiter: Waiter) -> tuple[Method, int]:
    best, speedup, result = None, 0.0, TrialResult()
    if REFERENCE.runs_on(device):
        best, speedup = (Method(engine=REFERENCE.name, device=device.address), 1), 1.0
    for trial in trials:
        result = remembered_result(trial, device.name, waiter)
        if result.problem is not None:
            waiter.failed(f"{trial.method} failed its trial: {result.problem.rstrip('.')}.")
        elif result.speedup > speedup:
            best, speedup = (trial.method, result.width), result.speedup
            if speedup > ENGINES[trial.method.engine].clear_speedup:
                break
    if best is None:
        problem = f"The device's only engine failed its trial: {result.problem}"
        raise DeviceError(problem, result.trouble)
    return best
