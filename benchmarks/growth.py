"""How the time and memory of `results`, its report and a sweep's page grow with the sweep.

    python -m benchmarks.growth [SETTINGSxSEEDSxEPOCHS ...]

Each size gets a new server, whose runs are finished with made-up results. Peak memory is the
process's resident high-water mark, so this needs Linux. The largest size writes 5 GB.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import h5py
import numpy as np
import requests

from harness.programs import Programs, peak_bytes, programs
from harness.synthetic import finish_runs
from mlcrunch import Project
from server_stub.storage import Location, Storage

SIZES = ("20000x1x10", "200000x1x10", "10x100x5000", "10x100x50000")


def fill(owned: Programs, settings: int, seeds: int, epochs: int) -> None:
    with h5py.File(owned.folder / "rows.h5", "w") as file:
        file.update(x=np.random.default_rng(0).normal(size=(40, 4)), y=np.arange(40) % 2)
    sweep = {
        "name": "growth",
        "task": "classification",
        "data": {"train": {"file": owned.folder / "rows.h5", "x": "x", "y": "y"}},
        "model": [{"linear": 8}, "relu", {"linear": "output"}],
        "training": {"lr": "$lr", "epochs": epochs},
        "parameters": {"lr": {"min": 1e-9, "max": 1, "scale": "log"}},
        "samples": settings,
        "seeds": seeds,
    }
    Project(owned.url, owned.token).submit(sweep)
    storage = Storage(Location(folder=owned.folder / "project"))
    finish_runs(storage, "growth")
    storage.database.close()


def peak_megabytes(pid: int) -> int:
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert peak is not None
    return round(int(peak[1]) * 1024 / 1e6)


@contextmanager
def timed(name: str, figures: dict[str, str]) -> Iterator[None]:
    began = time.monotonic()
    yield
    figures[name] = f"{time.monotonic() - began:.1f} s"


def measure(owned: Programs, settings: int, seeds: int, epochs: int) -> dict[str, str]:
    server, out, figures = owned.serve(), owned.folder / "out", dict[str, str]()
    fill(owned, settings, seeds, epochs)
    with requests.Session() as session:
        session.trust_env = False
        session.post(f"{owned.url}/sign-in", {"token": owned.token})
        for _ in range(2):  # The first request also imports the plotting library.
            with timed("page", figures):
                page = session.get(f"{owned.url}/sweeps/growth")
            page.raise_for_status()
    figures["server after the page"] = f"{peak_megabytes(server.pid)} MB"
    for name in ("results", "repeat"):
        began = time.time()
        with timed(name, figures):
            peaks = peak_bytes(owned.start("results", "growth", "--out", out))
        figures[f"{name}, memory"] = f"{peaks['mlcrunch'] / 1e6:.0f} MB"
        if name == "results":
            table, curves, report = (
                (out / file).stat().st_mtime
                for file in ("results.csv", "curves.csv", "report.html")
            )
            figures["until results.csv"] = f"{table - began:.1f} s"
            figures["report alone"] = f"{report - curves:.1f} s"
    figures["server after all"] = f"{peak_megabytes(server.pid)} MB"
    return figures


@click.command()
@click.argument("sizes", nargs=-1)
def main(sizes: tuple[str, ...]) -> None:
    for size in sizes or SIZES:
        settings, seeds, epochs = map(int, size.split("x"))
        with programs(warm=False) as owned:
            figures = measure(owned, settings, seeds, epochs)
            runs = sum(Project(owned.url, owned.token).sweep("growth").progress().runs.values())
        click.echo(f"{runs:,} runs of {epochs:,} epochs")
        for name, figure in figures.items():
            click.echo(f"  {name:<24}{figure:>10}")


if __name__ == "__main__":
    main()
