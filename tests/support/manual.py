"""The examples in docs/, so that tests can run them."""

import re
from pathlib import Path


def example(page, containing):
    """The one block of Python on a page that has this text."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    (block,) = (block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if containing in block)
    return block
