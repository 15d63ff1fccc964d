"""The Python blocks of the README and the manual. A page's blocks are one program, in order."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
TEXTS = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PAGES = [page for page, text in TEXTS.items() if BLOCK.search(text)]


def program(page, is_kept=lambda block: True):
    """The blocks, on the lines where the page has them."""
    text, source = TEXTS[page], ""
    for block in BLOCK.finditer(text):
        if is_kept(block[1]):
            source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source
