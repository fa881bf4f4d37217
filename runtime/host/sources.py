"""The C++ that stands in for CANN on a CPU: the AscendC header, its library and a little of ACL."""

from pathlib import Path

ROOT = Path(__file__).parent
INCLUDE = ROOT / "include"
SOURCES = ROOT / "src"


def host_files() -> dict[str, bytes]:
    """What a build folder needs, beside `project_files`, to build for a CPU on its own. Keyed by path."""
    paths = (path for folder in (INCLUDE, SOURCES) for path in folder.rglob("*"))
    files = {
        f"host/{path.relative_to(ROOT).as_posix()}": path.read_bytes()
        for path in paths
        if path.suffix in (".h", ".cpp", ".txt")
    }
    return dict(sorted(files.items()))
