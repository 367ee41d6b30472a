"""From a sweep to its runs."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from workunits.errors import InputError, SettingError, suggest, under
from workunits.spec import randomness
from workunits.spec.data import DatasetInfo
from workunits.spec.layers import parse_layer
from workunits.spec.schema import parse
from workunits.spec.shape import Network, Run, Shape
from workunits.spec.sweep import SweepSpec, Training

MAX_RUNS = 10_000_000
MAX_WEIGHTS = 100_000_000

Values = dict[str, JsonValue]


@dataclass(frozen=True)
class PlannedRun:
    shape: Shape
    run: Run
    parameters: Values


def expand(sweep: SweepSpec, data: DatasetInfo) -> list[PlannedRun]:
    """Every distinct run of a sweep. Raises `SettingError` if any one could not be trained."""
    _check_size(sweep)
    shapes: dict[str, Shape] = {}
    planned: dict[str, PlannedRun] = {}
    used: set[str] = set()
    for values in _combinations(sweep):
        with under("model"):
            model = _fill(sweep.model, values, used)
        with under("training"):
            training = parse(Training, _fill(sweep.training, values, used))
        shared = repr((model, training.model_dump(exclude={"lr", "weight_decay"})))
        if shared not in shapes:
            shapes[shared] = _shape(model, training, data)
        for seed in range(sweep.seeds):
            run = Run.of(shapes[shared], seed, training.lr, training.decay)
            planned.setdefault(run.key, PlannedRun(shapes[shared], run, values))
    _check_all_used(sweep, used, list(shapes.values()))
    return list(planned.values())


def _check_size(sweep: SweepSpec) -> None:
    grid = math.prod(len(parameter.values or ()) for parameter in sweep.parameters.values())
    runs = (sweep.samples or grid) * sweep.seeds
    if runs > MAX_RUNS:
        raise SettingError(
            ("samples" if sweep.samples else "seeds" if sweep.seeds > grid else "parameters",),
            f"this makes {runs:,} runs, and a sweep may have {MAX_RUNS:,}. Ask for fewer.",
        )


def _check_all_used(sweep: SweepSpec, used: set[str], shapes: list[Shape]) -> None:
    for name in sweep.parameters:
        if name not in used:
            problem = f"nothing uses it. Write ${name} in `model` or `training`, or remove it."
            raise SettingError(("parameters", name), problem)
    asked = any(key.lower() == "momentum" and value for key, value in sweep.training.items())
    if asked and all(shape.optimizer != "sgd" for shape in shapes):
        raise SettingError(("training", "momentum"), "only the sgd optimizer takes it. Remove it.")


def _combinations(sweep: SweepSpec) -> Iterator[Values]:
    if sweep.samples is None:
        choices = [parameter.values or () for parameter in sweep.parameters.values()]
        for combination in itertools.product(*choices):
            yield dict(zip(sweep.parameters, combination, strict=True))
        return
    # A stream for each name, so that more samples leave the earlier ones as they were.
    shares = {
        name: randomness.uniform(
            randomness.stream(zlib.crc32(name.encode()), randomness.Purpose.SEARCH), sweep.samples
        ).tolist()
        for name in sweep.parameters
    }
    for sample in range(sweep.samples):
        yield {name: p.at(shares[name][sample]) for name, p in sweep.parameters.items()}


def _fill(template: Any, values: Values, used: set[str]) -> Any:
    """Replace each `$name` in a template, keys included, and add its name to `used`."""
    if isinstance(template, str) and template.startswith("$"):
        name = template[1:]
        if name not in values:
            remedy = suggest(template, (f"${known}" for known in values)) if values else ""
            raise InputError(f"{template} is not under `parameters`. {remedy or 'Add it there.'}")
        used.add(name)
        return values[name]
    if not isinstance(template, Mapping | list):
        return template
    filled = {}
    for key, value in template.items() if isinstance(template, Mapping) else enumerate(template):
        with under(key):
            filled[str(_fill(key, values, used))] = _fill(value, values, used)
    return filled if isinstance(template, Mapping) else list(filled.values())


def _shape(model: list[Any], training: Training, data: DatasetInfo) -> Shape:
    with under("model"):
        network = _network(model, data)
    return Shape(
        data=data.contents,
        rows=data.rows["train"],
        task=data.task,
        network=network,
        optimizer=training.optimizer,
        momentum=training.momentum if training.optimizer == "sgd" else 0.0,
        batch_size=training.batch_size,
        epochs=training.epochs,
    )


def _network(model: list[Any], data: DatasetInfo) -> Network:
    layers, dims = [], data.input
    for position, entry in enumerate(model):
        with under(position):
            layers.append(parse_layer(entry, outputs=data.output[-1]))
            dims = layers[-1].output(dims)
    if dims != data.output:
        raise SettingError((len(model) - 1,), _output_mismatch(dims, data))
    network = Network(input=data.input, layers=tuple(layers))
    if network.weight_count == 0:
        raise InputError("no layer has weights to train. Add `linear: output`.")
    if network.weight_count > MAX_WEIGHTS:
        raise InputError(
            f"the network has {network.weight_count:,} weights, and the limit is "
            f"{MAX_WEIGHTS:,}. Make it smaller."
        )
    return network


def _output_mismatch(dims: tuple[int, ...], data: DatasetInfo) -> str:
    if dims[:-1] == data.output[:-1]:
        remedy = "End it with `linear: output`."
    elif len(dims) == 2 and len(data.output) == 1:
        remedy = "Add `last`, to keep only the last time step."
    else:
        remedy = "Check that `y` names the right dataset, and that no `last` drops an axis of it."
    return f"the model gives rows of shape {dims}, but the targets need {data.output}. {remedy}"
