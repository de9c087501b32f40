"""Install the project as a user would, without the network, and use it from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "jagged", ROOT / "kernels" / "jagged_kernels"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

USE = """
import sys, torch, jagged

x = jagged.from_rows([[1.0, 2.0], [], [3.0]], requires_grad=True)
dense = torch.cat([x * torch.tensor([10.0, 20.0]), x], 1).to_dense()
dense.sum().backward()
assert dense.tolist() == [[10, 40, 1, 2], [0, 0, 0, 0], [30, 3, 0, 0]]
assert x.grad.tolist() == [[11, 21], [], [11]]
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("jagged", "jagged_kernels"):
        print(module.__file__)
"""


def run(*command, cwd, path=()):
    env = {key: value for key, value in os.environ.items() if key != "JAGGED_BACKEND"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, path))
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *args, cwd):
    pytest.importorskip("setuptools", minversion="70.1")
    pytest.importorskip("pip")
    run(sys.executable, "-m", "pip", command, *OFFLINE, *args, cwd=cwd)


def modules_used_after_installing(requirement, folder):
    pip("install", "--target", folder / "site", requirement, cwd=folder)
    return [Path(line) for line in run(sys.executable, "-c", USE, cwd=folder, path=[folder / "site"]).splitlines()]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy: setuptools leaves a build folder behind, and packs whatever stale files it finds there.
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("jagged", "kernels", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    pip("wheel", "--wheel-dir", "dist", ".", cwd=folder)
    (path,) = (folder / "dist").glob("*.whl")
    return path


def test_the_wheel_holds_both_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in (*package.rglob("*.py"), package / "py.typed")
    }
    assert {name.partition("/")[0] for name in packed} == {"jagged", "jagged_kernels"}
    assert packed == sources


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists(), "it would shadow Hugging Face's `kernels`"


def test_the_wheel_works_outside_the_checkout(wheel, tmp_path):
    modules = modules_used_after_installing(wheel, tmp_path)
    # An editable install beside it could otherwise supply what the wheel lacks.
    assert {path.relative_to(tmp_path).parts[1] for path in modules} == {"jagged", "jagged_kernels"}


@pytest.mark.skipif(not ((ROOT / ".git").exists() and shutil.which("git")), reason="needs a git checkout")
def test_an_install_from_a_git_url_works(tmp_path):
    modules = modules_used_after_installing(f"git+{ROOT.as_uri()}", tmp_path)
    assert {path.relative_to(tmp_path).parts[1] for path in modules} == {"jagged", "jagged_kernels"}


def test_the_package_runs_without_triton(tmp_path):
    ask_for_triton = """
try:
    with jagged.backend("triton"):
        x.to_dense()
except RuntimeError as error:
    print(error)
"""
    script = "import sys; sys.modules['triton'] = None" + USE + ask_for_triton
    output = run(sys.executable, "-c", script, cwd=tmp_path, path=[package.parent for package in PACKAGES])
    assert "the 'triton' backend needs Triton" in output
