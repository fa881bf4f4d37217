"""The pages on the Python API say what it does."""

import re
from pathlib import Path

import pytest

import ascforge as af

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["python.md", "pypto.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_table_of_ops_lists_only_exported_names():
    table = re.search(
        r"\| Group \| Functions \|.*?\n\n", (DOCS / "python.md").read_text(encoding="utf-8"), re.DOTALL
    )
    assert set(re.findall(r"`(\w+)`", table.group())) <= set(af.__all__)
