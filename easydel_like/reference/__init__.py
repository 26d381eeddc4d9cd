"""The pages of the manual that are generated from the code. `make docs` writes them.

Nothing here prints a `repr` or a help text that Python or a library made, so the pages are the
same under every version of those.
"""

from easydel_like.reference import api, commands, keys

PAGES = {"api.md": api.page, "commands.md": commands.page, "configuration.md": keys.page}
