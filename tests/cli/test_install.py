"""The package as a user gets it: from a wheel or a git URL, outside the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import tomli
import torch

from tests.cli.commands import final_digest
from tests.harness import run_command

ROOT = Path(__file__).parents[2]
SHIPPED = {"lightning_coll": "lightning_coll", "conf": "lightning_coll/conf", "examples": "lightning_coll/examples"}
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def pip(*arguments):
    result = run_command([sys.executable, "-m", "pip", *arguments])
    assert result.returncode == 0, result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    pip("wheel", *OFFLINE, "--wheel-dir", checkout / "dist", checkout)
    return next((checkout / "dist").glob("*.whl"))


def install(requirement, folder):
    """Into a new environment that borrows our dependencies, but not our editable install. Returns its site folder."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    pip("--python", folder / "bin/python", "install", *OFFLINE, "--no-compile", "--ignore-installed", requirement)
    return packages


def sources(checkout):
    return {
        f"{target}/{path.relative_to(checkout / name)}": path.read_bytes()
        for name, target in SHIPPED.items()
        for path in (checkout / name).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_every_package_is_listed():
    listed = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {str(Path(name).parent).replace("/", ".") for name in sources(ROOT) if name.endswith(".py")}


@pytest.mark.slow
def test_wheel_holds_every_file(checkout, wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packed = {name for name in names if ".dist-info/" not in name}
    assert packed == set(sources(checkout)), "List the package, or the kind of file, under tool.setuptools."
    assert "lightning_coll/py.typed" in packed and any(name.endswith("LICENSE") for name in names)


@pytest.mark.slow
def test_command_trains_from_a_wheel(wheel, tmp_path):
    install(wheel, tmp_path / "venv")
    command = [
        tmp_path / "venv/bin/lightning-coll",
        "strategy=reduce_scatter",
        "trainer.devices=2",
        "trainer.max_steps=10",
    ]
    result = run_command(command, timeout=300, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0 and final_digest(result.stdout), result.stdout
    (folder,) = tmp_path.glob("outputs/*/*")
    assert torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"] == 10
    assert (folder / "rank1.log").exists()


@pytest.mark.slow
def test_git_url_installs_the_same_files_and_command(checkout, tmp_path):
    packages = install(f"git+{checkout.as_uri()}", tmp_path / "venv")
    installed = (path for path in (packages / "lightning_coll").rglob("*") if path.is_file())
    assert {str(path.relative_to(packages)): path.read_bytes() for path in installed} == sources(checkout)
    result = run_command([tmp_path / "venv/bin/lightning-coll", "strategy=reduce_scatter", "--cfg", "job"])
    assert "grad_sync: reduce_scatter" in result.stdout
