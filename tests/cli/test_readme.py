"""The README's model, commands and kernel are real."""

import re
import shlex
import shutil
from pathlib import Path

from cli_tools import cli

import ascforge as af

ROOT = Path(__file__).parent.parent.parent
README = (ROOT / "README.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", README, re.DOTALL))


def test_the_commands_run():
    Path("block.py").write_text(BLOCKS["python"])
    for line in BLOCKS["sh"].splitlines():
        if "--build" not in line or shutil.which("c++"):
            cli(*shlex.split(line, comments=True)[1:])


def test_the_excerpt_is_what_the_compiler_emits():
    Path("block.py").write_text(BLOCKS["python"])
    assert " ".join(BLOCKS["cpp"].split()) in " ".join(af.compile("block.py").kernels[0].source.split())


def test_every_link_leads_somewhere_and_every_page_is_listed():
    pages = list((ROOT / "docs").glob("*.md"))
    for page in (ROOT / "README.md", *pages):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [page.name for page in pages if f"docs/{page.name}" not in README] == []
