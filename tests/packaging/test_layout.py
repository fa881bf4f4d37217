"""The arrows between the packages, and what ships."""

import ast
import functools
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
LAYERS = ("ir", "compiler", "codegen", "runtime")
PACKAGES = (*LAYERS, "driver")


def sources(package):
    """Hidden files are tools' settings, and do not ship."""
    paths = (ROOT / package).rglob("[!.]*")
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


@functools.cache
def parsed(path):
    return ast.parse(path.read_bytes())


def imported_parts(path):
    """The parts of ascforge that a module imports, even inside a function."""
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, _, rest = f"{prefix}{alias.name}".partition(".")
                if top == "ascforge":
                    yield rest.partition(".")[0]


@pytest.mark.parametrize("package", LAYERS)
def test_a_package_imports_only_itself_and_the_ir(package):
    modules = [path for path in sources(package) if path.suffix == ".py"]
    arrows = {(str(path.relative_to(ROOT)), part) for path in modules for part in imported_parts(path)}
    assert arrows and {arrow for arrow in arrows if arrow[1] not in (package, "ir")} == set()


def test_the_driver_imports_nothing_from_the_root():
    modules = [path for path in sources("driver") if path.suffix == ".py"]
    assert {part for path in modules for part in imported_parts(path)} == set(PACKAGES)


def test_the_root_holds_only_public_modules():
    public = {"__init__", "__main__", "cli", "init", "onnx_backend", "testing"}
    assert {path.stem for path in ROOT.glob("*.py")} == public


def test_no_two_classes_share_a_name():
    modules = [path for package in PACKAGES for path in sources(package) if path.suffix == ".py"]
    classes = (node for path in modules for node in parsed(path).body)
    names = Counter(node.name.lstrip("_") for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent for package in PACKAGES for path in sources(package) if path.suffix == ".py"}
    found = [".".join(("ascforge", *folder.relative_to(ROOT).parts)) for folder in folders]
    assert listed == sorted(["ascforge", *found])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of an sdist, from a copy that has no stale build files."""
    copy = tmp_path_factory.mktemp("wheel") / "checkout"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", copy], cwd=copy.parent, check=True)
    return next(copy.glob("dist/*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_at_the_top_level(wheel):
    files = [*ROOT.glob("*.py"), ROOT / "py.typed", *(path for name in PACKAGES for path in sources(name))]
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"ascforge/{path.relative_to(ROOT).as_posix()}" for path in files}


def test_the_wheel_does_the_main_job_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        site,
    ]
    subprocess.run([*install, wheel], check=True)
    shutil.copy(ROOT / "examples" / "prelu_block.py", tmp_path)

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True
        ).stdout

    assert run(sys.executable, "-c", "import ascforge.cli; print(ascforge.cli.__file__)").startswith(
        str(site)
    )
    run(site / "bin" / "ascforge", "compile", "prelu_block.py", "-o", "out")
    assert (tmp_path / "out" / "CMakeLists.txt").exists()
    assert "PASS" in run(site / "bin" / "ascforge", "diff", "prelu_block.py")
