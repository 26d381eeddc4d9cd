"""Writes the generated pages into a folder: `python -m easydel_like.reference docs`."""

import sys
from pathlib import Path

from easydel_like.reference import PAGES

for name, page in PAGES.items():
    Path(sys.argv[1], name).write_text(page(), encoding="utf-8")
