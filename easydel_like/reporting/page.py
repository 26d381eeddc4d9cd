"""Runs as HTML: a page that needs no network and no script, or a fragment for a notebook."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
from etils import epath

from easydel_core.errors import UserError
from easydel_like import __version__
from easydel_like.reporting import heat_map, tables
from easydel_like.reporting.callback import Record
from easydel_like.reporting.charts import charts_of, colour_of
from easydel_like.reporting.runs import RunSummary

REPORT = "report.html"


def report(*output_dirs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> epath.Path:
    """Writes one self-contained HTML page of a run, or of several overlaid, and returns its path.

    `output` is a file or an existing folder; by default the page is `report.html` in the first run's folder.
    """
    if not output_dirs:
        raise UserError("There is no run to report on. Give the output_dir of at least one.")
    runs = list(map(RunSummary.read, _names(output_dirs), output_dirs))
    path = epath.Path(output or output_dirs[0]).expanduser()
    path = path / REPORT if path.is_dir() else path
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report would overwrite {path}. Choose an output that ends in .html.")
    chosen, defaults = tables.config_rows(runs)
    page = _render("page.jinja", runs, header=tables.header_rows(runs), chosen=chosen, defaults=defaults)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page.encode(errors="replace"))  # JSON may hold half of a surrogate pair, which UTF-8 cannot
    return path


def notebook_html(name: str, history: Iterable[Record], stopped_by: str | None) -> str:
    return _render("notebook.jinja", [RunSummary.of(name, history)], stopped_by=stopped_by)


def _names(folders: Sequence[str | os.PathLike[str]]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths = [epath.Path(os.path.abspath(folder)).parts for folder in folders]
    length = next(n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(set(paths)))
    return [os.path.join(*parts[-length:]) for parts in paths]


def _render(template: str, runs: Sequence[RunSummary], **more: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("easydel_like.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"colour_of": colour_of, "headlines": tables.headlines, "version": __version__}
    environment.globals |= {"palette": heat_map.PALETTE, "not_finite": heat_map.NOT_FINITE}
    drawings = {"charts": charts_of(runs), "heat_maps": heat_map.heat_maps_of(runs)}
    return environment.get_template(template).render(runs=runs, **drawings, **more)
