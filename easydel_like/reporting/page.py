"""Runs as HTML: a page that needs no network and no script, or a fragment for a notebook."""

import hashlib
import os
from collections.abc import Iterable, Sequence

import jinja2
from etils import epath

from easydel_core.errors import UserError
from easydel_like import __version__
from easydel_like.io import migrations
from easydel_like.io.durable import write_atomically
from easydel_like.reporting import tables
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metrics_file import METRICS, stream_metrics
from easydel_like.reporting.runs import RunSummary
from easydel_like.reporting.sweep_file import SWEEP_FILE, SweepRecord

REPORT = "report.html"


def report(
    *output_dirs: str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> epath.Path:
    """Writes one self-contained HTML page of a run, or of several runs overlaid.

    It charts every metric, whatever the objective. It needs no devices, and a run may be under way.

    Args:
      *output_dirs: Each run's folder, or one sweep's.
      output: The page's file, or an existing folder to put `report.html` in. By default it is the
        first run's folder.

    Returns:
      The page's path.

    Raises:
      UserError: If a folder holds no run, or the page would replace a file of the user's.

    Example:
      >>> easydel_like.report("model-out", output="first-try.html").name
      'first-try.html'
    """
    if not output_dirs:
        raise UserError("There is no run to report on. Give the output_dir of at least one.")
    page = _page_of(output_dirs)
    path = epath.Path(output or output_dirs[0]).expanduser()
    if path.is_dir():
        path = path / REPORT
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report would overwrite {path}. Choose an output that ends in .html.")
    if path.exists() and not _is_our_page(path.read_bytes()):
        raise UserError(
            f"{path} is not a report, or has been edited since it was made, so it is not replaced. "
            "Move it, or choose another output."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    content = page.encode(errors="replace")  # JSON may hold half of a surrogate pair
    write_atomically(path, _sealed(content))  # half of a page would not pass for ours next time
    return path


def _page_of(folders: Sequence[str | os.PathLike[str]]) -> str:
    names = _names(folders)
    file = epath.Path(folders[0]).expanduser() / SWEEP_FILE
    if len(folders) == 1 and file.exists() and not (file.parent / METRICS).exists():
        sweep = SweepRecord.parse(file.read_bytes(), file)
        return sweep_html("sweep_page.jinja", file.parent, sweep, name=names[0])
    runs = list(map(RunSummary.read, names, folders))
    config = tables.config_rows(runs)._asdict()
    return _runs_html("page.jinja", runs, header=tables.header_rows(runs), **config)


def sweep_html(template: str, folder: epath.Path, sweep: SweepRecord, **variables: object) -> str:
    """Returns a sweep's table, its score against each setting, and its trials' curves together."""
    from easydel_like.reporting import charts, sweep_charts  # matplotlib takes a second to import

    runs = [RunSummary.of(x.folder, stream_metrics(folder / x.folder)) for x in sweep.trials]
    for run, trial in zip(runs, sweep.trials, strict=True):
        if trial.status == "diverged":  # its curve would flatten all the others
            run.metrics.clear()
    drawn = [*sweep_charts.setting_charts(sweep), *charts.main_charts(runs, sweep.metric)]
    return _render(template, sweep=sweep, charts=drawn, **variables)


def _sealed(page: bytes) -> bytes:
    """Ends a page with its own hash, by which it is known for ours wherever it is put."""
    return page + b"\n<!-- sha256 " + hashlib.sha256(page).hexdigest().encode() + b" -->\n"


def _is_our_page(content: bytes) -> bool:
    page = content.rpartition(b"\n<!-- sha256 ")[0]
    return content == _sealed(page) or migrations.is_unsealed_report(content)


def notebook_html(name: str, history: Iterable[Record], stopped_by: str | None) -> str:
    """Returns a run's headline metrics and charts as a fragment of HTML."""
    return _runs_html("notebook.jinja", [RunSummary.of(name, history)], stopped_by=stopped_by)


def _names(folders: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Names each folder by the shortest ending of its path that tells them all apart."""
    paths = [epath.Path(os.path.abspath(folder)).parts for folder in folders]
    length = 1
    while len({parts[-length:] for parts in paths}) < len(set(paths)):
        length += 1
    return [os.path.join(*parts[-length:]) for parts in paths]


def _runs_html(template: str, runs: Sequence[RunSummary], **variables: object) -> str:
    from easydel_like.reporting import charts, heat_map  # matplotlib takes a second to import

    drawn = {"charts": charts.charts_of(runs), "heat_maps": heat_map.heat_maps_of(runs)}
    return _render(template, runs=runs, **drawn, **variables)


def _render(template: str, **variables: object) -> str:
    from easydel_like.reporting import charts, heat_map

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("easydel_like.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "colour_of": charts.colour_of,
        "headlines": tables.headlines,
        "not_finite": heat_map.NOT_FINITE,
        "ramp": heat_map.RAMP,
        "version": __version__,
    }
    return environment.get_template(template).render(**variables)
