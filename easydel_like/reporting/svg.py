"""Matplotlib figures as SVG that can stand inside a page of HTML."""

import contextlib
import io
from collections.abc import Iterator
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

POINTS_PER_INCH = 72
INK = "#010203"  # stands for the page's text colour, which differs in a dark theme
STYLE = {
    "axes.axisbelow": True,
    "axes.xmargin": 0.01,
    "axes.spines.bottom": False,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 11.5,
    "grid.alpha": 0.11,
    "grid.color": INK,
    "lines.dash_capstyle": "round",
    "lines.solid_capstyle": "round",
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # so that the same run gives the same page
    "text.parse_math": False,
    "xtick.bottom": False,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "ytick.left": False,
}


@contextlib.contextmanager
def axes_by_step(width: int, height: int, left: int = 60) -> Iterator[Axes]:
    """Yields a new figure's axes, with steps along x. The user's own style is left as it is."""
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(width / POINTS_PER_INCH, height / POINTS_PER_INCH))
        figure.subplots_adjust(left / width, 26 / height, 1 - 28 / width, 1 - 10 / height)
        axes = figure.subplots()
        steps = MaxNLocator(width // 90, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(steps)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.patch.set_visible(False)
        yield axes


def inline_svg(axes: Axes, label: str, tooltips: dict[str, list[str]]) -> str:
    """Returns the figure as an `<svg>` element that names no address and styles nothing else.

    Args:
      axes: The figure's axes.
      label: What a screen reader says for it.
      tooltips: By a line's `gid`, a text for the line and then one for each of its markers.
    """
    file = io.StringIO()
    axes.figure.canvas.print_figure(file, format="svg", facecolor="none")
    root = ElementTree.fromstring(file.getvalue())
    for element in root.iter():
        # HTML needs no namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {
            name.rpartition("}")[2]: " ".join(value.replace(INK, "currentColor").split())
            for name, value in element.items()
        }
    for group in root.iter("g"):
        if name := group.attrib.pop("id", None):  # every figure has the same ids
            group.set("class", name)
        for element, text in zip(
            [group, *group.iter("use")], tooltips.get(name or "", ()), strict=False
        ):
            ElementTree.SubElement(element, "title").text = text
    root[:] = root.findall("g")  # the rest is metadata, and a style sheet for the whole page
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
    return ElementTree.tostring(root, encoding="unicode")
