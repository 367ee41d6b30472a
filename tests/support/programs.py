"""The real command line, in processes that the test owns."""

import csv
import os
import re
import signal
import subprocess
import sys
from unittest.mock import patch

import psutil

from benchmarks.programs import eventually
from client.home import Home
from client.status import read_status

# Whatever else the testing machine is doing must not pause the work.
STEADY = "run_on_battery: true\ndisk: {min_free: 0}\n"
ONE_CORE = STEADY + "cpu: {max_cores: 1, pause_above_load: off}\ngpu: {enabled: false}\n"
MLCRUNCH = [sys.executable, "-P", "-m", "mlcrunch"]


def make_home(home, kernels):
    (home / "cache").mkdir(parents=True)
    (home / "cache/engines").symlink_to(kernels)
    return home


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _hear_ctrl_c():
    """A suite that a shell runs in the background inherits SIGINT as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


class Programs:
    def __init__(self, folder, cache):
        self.folder, self.cache, self.started, self.environment = folder, cache, [], {}

    def home(self, name):
        home = self.folder / name
        return home if home.exists() else make_home(home, self.cache)

    def _options(self, home):
        variables = {**os.environ, **self.environment, "MLCRUNCH_HOME": str(self.home(home))}
        return {"env": variables, "cwd": self.folder, "text": True, "preexec_fn": _hear_ctrl_c}

    def run(self, *arguments, home="home", status=0):
        command = [*MLCRUNCH, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, timeout=280, **self._options(home))
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def start(self, *arguments, home="home"):
        log = self.folder / f"{arguments[0]}-{len(self.started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*MLCRUNCH, *map(str, arguments)], stdout=file, stderr=file, **self._options(home)
            )
        process.log = log
        self.started.append(process)
        return process

    def serve(self, *arguments, port=0):
        server = self.start("serve", "--dir", "project", "--port", port, *arguments)
        line = eventually(lambda: re.search(r"mlcrunch (join (\S+) .*)\n", server.log.read_text()))
        self.join_arguments, self.url = line[1].split(), line[2]
        self.token = (self.folder / "project/admin.token").read_text().strip()
        self.environment |= {"MLCRUNCH_SERVER": self.url, "MLCRUNCH_TOKEN": self.token}
        return server

    def join(self, home="home", preferences=ONE_CORE):
        self.run(*self.join_arguments, home=home)
        (self.home(home) / "app_config.yaml").write_text(preferences)

    def status(self, home="home"):
        """As `status --json` gives it, without a process for each look."""
        with patch.dict(os.environ, MLCRUNCH_HOME=str(self.home(home))):
            return read_status(Home.find()).model_dump(mode="json")

    def training_pids(self, home="home"):
        """The pipelines that are some way into a unit."""
        pipelines = (p for device in self.status(home)["devices"] for p in device["pipelines"])
        return [p["pid"] for p in pipelines if p["progress"] > 0]

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
