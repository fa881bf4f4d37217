"""Finding the compiler, and the cache of what it built."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cli_tools import cli
from host_tools import PRELUDE, needs_compiler, run_source

from ascforge.ir.errors import AscforgeError, KernelError
from ascforge.runtime.host.build import INCLUDE
from ascforge.runtime.host.cache import Cache, open_cache
from ascforge.runtime.host.toolchain import Compiler

ONE = np.float32([1])
SOURCE = PRELUDE + "__global__ __vector__ void k(GM_ADDR, GM_ADDR y) { Global<float>(y).SetValue(0, VALUE); }"


def run(folder, value):
    return run_source(folder, SOURCE.replace("VALUE", value), {"x": ONE}, ONE)[0]


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CXX", "no-such-compiler -O1", "'no-such-compiler'"),
        ("CXX", "'", "not a command"),
        ("PATH", "", "no C++"),
    ],
)
def test_without_a_compiler_only_the_host_backend_fails(monkeypatch, data, variable, value, words):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    case = data / "cases/tail_unaligned_rows"
    result = cli("diff", case, "--backend", "host", status=None)
    assert (result.exit_code, words in result.output, "--backend sim" in result.output) == (2, True, True)
    cli("diff", case)


@needs_compiler
def test_the_same_text_is_built_once_wherever_it_is(monkeypatch, tmp_path_factory):
    assert run(tmp_path_factory.mktemp("first"), "2") == 2
    monkeypatch.setattr(Compiler, "run", lambda *_, **__: pytest.fail("it was built again"))
    assert run(tmp_path_factory.mktemp("second"), "2") == 2


@needs_compiler
def test_runs_at_once_share_the_cache(tmp_path_factory):
    value = time.time_ns() % 2**24  # a text that no earlier run has cached
    folders = [tmp_path_factory.mktemp("run") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, folders, [str(value)] * 3)) == [value] * 3


@needs_compiler
def test_a_kernel_that_ends_the_process_is_a_crash(tmp_path):
    with pytest.raises(KernelError, match="crash: the process ended with status 3"):
        run(tmp_path, "(__builtin_exit(3), 0)")


@needs_compiler
def test_a_link_error_names_the_symbol(tmp_path):
    with pytest.raises(AscforgeError, match="absent"):
        run_source(tmp_path, "float absent();\n" + SOURCE.replace("VALUE", "absent()"), {"x": ONE}, ONE)


@needs_compiler
def test_a_file_in_utf16_is_refused(tmp_path):
    with pytest.raises(AscforgeError, match="save it as UTF-8"):
        run_source(tmp_path, SOURCE.encode("utf-16"), {"x": ONE}, ONE)


def test_a_failed_build_leaves_nothing_in_the_cache(tmp_path):
    def make(path):
        path.write_text("half")
        raise AscforgeError("stopped")

    with pytest.raises(AscforgeError):
        Cache(tmp_path).get("a.o", make)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("who"),
        lambda path: path.write_text("while"),
        lambda path: path.chmod(0o644),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: path.with_suffix(".runner.seal").unlink(),
    ],
    ids=["cut short", "changed", "mode", "folder", "no seal"],
)
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    made = []

    def make(path):
        made.append(path.write_text("whole"))
        path.chmod(0o755)

    cache = Cache(tmp_path)
    cache.get("a.runner", make)
    damage(cache.get("a.runner", make))
    assert cache.get("a.runner", make).read_text() == "whole" and len(made) == 2


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize("arch", [2201, 3510])
def test_the_header_builds_with_clang(arch):
    source = """
        #include "kernel_operator.h"
        template class AscendC::LocalMemAllocator<AscendC::Hardware::L0C>;
        void f() {
            AscendC::LocalMemAllocator<AscendC::Hardware::UB> ub;
            ub.Alloc<float, 64>();
            ub.Alloc<float>(64);
        }"""
    command = [
        "clang++",
        "-std=c++17",
        f"-D__NPU_ARCH__={arch}",
        f"-I{INCLUDE}",
        "-fsyntax-only",
        "-xc++",
        "-",
    ]
    subprocess.run(command, input=source, text=True, check=True)


def test_trimming_keeps_what_was_used_last(tmp_path):
    for days, name in enumerate(("in use", "recent", "old")):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    Cache(tmp_path).trim(20)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in use", "recent"]
    Cache(tmp_path).trim(0)
    assert [path.name for path in tmp_path.iterdir()] == ["in use"]


def test_a_cache_that_cannot_be_made_falls_back(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert open_cache(tmp_path).folder == tmp_path
