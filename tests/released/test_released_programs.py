"""The first release's own daemon, server and commands, from git, beside today's."""

import json
import subprocess
import sys
from contextlib import contextmanager

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest

import harness.programs
from harness.programs import ONE_CORE, STEADY, eventually, read_csv
from tests.support.builders import ROOT, blobs_sweep
from tests.support.gpus import opencl_address
from workunits.wire import transport

FIRST_RELEASE = "c8bbbb6"
ON_OPENCL = STEADY + "cpu: {max_cores: 0}\ngpu: {opencl: any, run_while_in_use: true}\n"
# On a host's path, this ends each unit at its first epoch's end, and holds it to that one unit.
ONE_EPOCH = """
import sys
if "run" in sys.orig_argv:
    from dataclasses import replace
    from client import daemon
    from client.pipeline import pool
    from client.decide.readings import Controls

    def decide(state, event, now, decide=daemon.decide, had=set()):
        had.update(state.units)
        for device in state.devices.values() if had or hasattr(event, "grant") else ():
            device.ask_at = 1e99  # the first release's
            for project in getattr(state, "projects", {}).values():
                project.ask_at[device.id] = 1e99
        if had and hasattr(event, "readings"):
            finishing = replace(event.readings, controls=Controls(finishing=True))
            event = replace(event, readings=finishing)
        return decide(state, event, now)

    daemon.decide, pool.UNIT_SECONDS = decide, 0.0
"""


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has commit {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("first-release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def version(programs, old_source, tmp_path):
    """Within `version("old")`, the programs that start are the first release's."""
    opencl_address()
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(ONE_EPOCH)

    @contextmanager
    def chosen(which):
        programs.environment["PYTHONPATH"] = f"{old_source if which == 'old' else ROOT}:{hooks}"
        yield
        del programs.environment["PYTHONPATH"]

    return chosen


def query(programs, sql):
    return harness.programs.query(programs.folder / "project", sql)


@pytest.mark.parametrize("server", ["new", "old"])
def test_a_run_passes_from_a_new_host_to_a_released_one_and_back(programs, version, server):
    """The new host trains on `fused-gpu`, and neither is trusted."""
    training = {"lr": "$lr", "batch_size": 2, "epochs": 3, "patience": 9}
    sweep = blobs_sweep(
        programs.folder, training=training, parameters={"lr": {"values": [0.003]}}, seeds=1
    )
    other = "old" if server == "new" else "new"
    with version(server):
        programs.serve()
    with version(other):
        programs.run("submit", sweep)
    for host, preferences in (("new", ON_OPENCL), ("old", ONE_CORE)):
        with version(host):
            programs.join(host, preferences)
            assert ("fused-gpu" in programs.run("train", "--help")) == (host == "new")
    for host in ("new", "old", "new"):
        with version(host):
            programs.run("run", "--until-idle", home=host)
    eventually(lambda: query(programs, "SELECT stage FROM runs") == [("done",)])

    counted = "SELECT host_id, verdict FROM segments JOIN leases ON leases.id = lease_id"
    chain = query(programs, f"{counted} ORDER BY end_step")
    assert chain == [(1, "passed"), (2, "passed"), (1, "passed")]
    if server == "new":
        assert query(programs, "SELECT version FROM leases ORDER BY start_step") == [
            (2,),
            (1,),
            (2,),
        ]
    assert {host["strikes"] for host in json.loads(programs.run("admin", "hosts", "--json"))} == {0}
    for which in ("old", "new"):
        with version(which):
            programs.run("results", "blobs", "--out", which + "-results")
    old, new = (programs.folder / f"{which}-results" for which in ("old", "new"))
    assert read_csv(old / "results.csv") == read_csv(new / "results.csv")
    assert float(read_csv(old / "results.csv")[0]["test_accuracy"]) > 0.9
    assert (
        len({path.read_bytes() for folder in (old, new) for path in folder.glob("weights/*")}) == 1
    )


def test_a_large_upload_reaches_a_released_server_whole(programs, version, monkeypatch):
    with version("old"):
        programs.serve("--workers", 0)
    monkeypatch.setattr(transport, "PIECE_BYTES", 1000)
    (path := programs.folder / "upload").write_bytes(bytes(5000))
    sha256 = transport.Transport(programs.url, programs.token).upload(path)
    assert query(programs, "SELECT sha256, size FROM uploads") == [(sha256, 5000)]


CONTENTS = """
import json, sys
from mlcrunch.preparation import prepare

for task, data in json.load(sys.stdin):
    sweep = {"name": "s", "task": task, "data": data, "model": [{"linear": "output"}]}
    with prepare(sweep) as prepared:
        print(prepared.data.info.contents, prepared.shapes[0][0].key)
"""


def test_data_that_the_first_release_read_correctly_keeps_its_hash(old_source, tmp_path):
    size, words = np.linspace(0, 1, 30) ** 2, np.array(["1", "NA", "x"])[np.arange(30) % 3]
    frame = pd.DataFrame({"id": range(30), "size": size, "big": size > 0.5, "kind": words})
    frame.assign(seen=pd.date_range("2020", periods=30)).to_hdf(
        path := tmp_path / "f.h5", key="t", format="table"
    )
    frame.drop(columns="kind").to_hdf(path, key="f")
    with h5py.File(path, "r+") as file:
        file.update(
            c=frame[["id", "size"]].to_records(index=False), numerals=(frame.id % 3).to_numpy("S1")
        )
    with netCDF4.Dataset(tmp_path / "n.nc", "w") as file:
        file.createDimension("row", 30)
        file.createVariable("x", "u1", "row")[:] = 255 * frame.big
        (packed := file.createVariable("y", "i2", "row", fill_value=-1)).scale_factor = 0.01
        packed[3:] = size[3:]
    splits = [
        ("classification", path, ["t/id", "t/size", "t/big", "t/index", "t/seen"], "t/kind"),
        ("classification", path, {"dataset": "f", "columns": ["size", "id"]}, "f/big"),
        ("regression", path, "f/block1_values", {"dataset": "t/table", "columns": "size"}),
        ("classification", path, "c", "numerals"),
        ("regression", path, "c", "c"),
        ("regression", tmp_path / "n.nc", "x", "y"),
    ]
    sweeps = [
        (
            task,
            {
                "train": {"file": str(file), "x": x, "y": y},
                "missing_targets": "ignore",
                "normalize": how,
            },
        )
        for task, file, x, y in splits
        for how in ("none", "standard")
    ]
    old, new = (
        subprocess.run(
            [sys.executable, "-c", CONTENTS],
            input=json.dumps(sweeps),
            cwd=source,
            capture_output=True,
            text=True,
        )
        for source in (old_source, ROOT)
    )
    assert (new.stdout, len(old.stdout.splitlines())) == (old.stdout, 12), old.stderr + new.stderr
