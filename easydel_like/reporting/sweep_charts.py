"""A sweep's score against each of its settings."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from easydel_like.reporting.charts import LARGEST, NARROW, Chart, colour_of
from easydel_like.reporting.svg import INK, axes_by_step, inline_svg
from easydel_like.reporting.sweep_file import SweepRecord, Trial, is_number, values_text
from easydel_like.reporting.tables import short_number

LONGEST_TICK = 24  # characters


def setting_charts(sweep: SweepRecord) -> list[Chart]:
    """Returns a chart for each axis of the grid that varies among the trials that finished."""
    scored = [x for x in sweep.trials if x.status == "finished" and x.score is not None]
    varied = [keys for keys in sweep.axes if len({values_text(x, keys) for x in scored}) > 1]
    return [_chart(sweep, scored, keys) for keys in varied]


def _chart(sweep: SweepRecord, trials: list[Trial], keys: list[str]) -> Chart:
    """The values are spaced evenly, since a grid's are often a factor apart."""
    if all(is_number(trial.settings.get(keys[0])) for trial in trials):
        trials = sorted(trials, key=lambda trial: trial.settings[keys[0]])
    ticks = list(dict.fromkeys(values_text(trial, keys) for trial in trials))
    title = f"{sweep.metric} by {', '.join(keys)}"
    others = [key for key in sweep.keys if key not in keys]
    alike = defaultdict(list)
    tooltips = {}
    with axes_by_step(*NARROW) as axes:
        for trial in trials:
            assert trial.score is not None
            height = min(max(trial.score, -LARGEST), LARGEST)
            point = (ticks.index(values_text(trial, keys)), height)
            alike[values_text(trial, others)].append(point)
            number = sweep.trials.index(trial)
            axes.plot(
                *point, "o", color=colour_of(number), gid=f"dot_{number}", zorder=3, clip_on=False
            )
            tooltips[f"dot_{number}"] = [f"{trial.folder}: {short_number(trial.score)}"]
        for points in alike.values():
            axes.plot(*zip(*points, strict=True), color=INK, alpha=0.3, linewidth=1.2)
        _lay_out(axes, ticks)
        note = "a line joins trials that differ only in this"
        return Chart(title, note, is_wide=False, svg=inline_svg(axes, title, tooltips))


def _lay_out(axes: Axes, ticks: list[str]) -> None:
    axes.set_xticks(range(len(ticks)), [tick[:LONGEST_TICK] for tick in ticks])
    axes.set_xlim(-0.3, len(ticks) - 0.7)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: short_number(value))
    axes.grid(axis="y", clip_on=False)
