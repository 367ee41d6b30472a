import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from harness.programs import read_csv
from tests.support.builders import ROOT


@pytest.mark.slow
def test_a_wheel_runs_the_demo_outside_the_checkout(tmp_path, programs):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)

    venv.create(environment)
    python = environment / "bin/python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    # Borrow the dependencies. A .pth file's folders are not searched for further .pth files, so
    # the editable install of the checkout stays out of sight.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    variables = os.environ | {"MLCRUNCH_HOME": str(programs.home("home"))}
    demo = [environment / "bin/mlcrunch", "demo"]
    done = subprocess.run(demo, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Results are in mlcrunch-demo" in done.stdout
    rows = read_csv(tmp_path / "mlcrunch-demo/results.csv")
    assert min(float(row["test_loss"]) for row in rows) < 0.003  # Guessing gives 0.03.
