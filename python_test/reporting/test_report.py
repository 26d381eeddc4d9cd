import base64
import io
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgba_array
from matplotlib.image import imread

import easydel_like
from easydel_like import TrainResult, UserError, __version__, report
from easydel_like.reporting.heat_map import NOT_FINITE, RAMP
from easydel_like.reporting.metric_names import without_per_tensor
from easydel_like.reporting.runs import RunSummary
from support import write_rows

MARKUP = '</title></style><script>alert("x")</script><img src=x onerror=y> & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.attributes, self.texts = html, set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)

    def pictures(self, label):
        found = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", self.html, re.DOTALL))
        return [svg for svg in found if svg.get("aria-label").startswith(label)]


def write_run(folder, records, config=None, header=None, samples=None):
    folder.mkdir(parents=True)
    write_rows(folder / "metrics.jsonl", records)
    if config:
        config = easydel_like.load_config({"base_model": "base"} | config).model_dump(mode="json")
        (folder / "run.json").write_text(json.dumps({"config": config, "header": header or {}}))
    if samples:
        (folder / "samples.json").write_text(json.dumps({"samples": samples}))
    return folder


def page_of(*folders):
    return Page(easydel_like.report(*folders).read_text())


def losses(*values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, start=1)]


def groups(svg, kind):
    return [group for group in svg.iter("g") if group.get("class", "").split("_")[0] == kind]


def corners(path):
    return np.array(re.findall(r"[ML] (\S+) (\S+)", path.get("d")), float)


def read_off(svg, kind="line"):
    """The points of each path in the units of the axes' labels, as a reader would find them."""

    def scale(axis, place):
        ticks = groups(svg, axis)
        values = [float(tick.findtext(".//text").replace(",", "")) for tick in ticks]
        return np.poly1d(np.polyfit(list(map(place, ticks)), values, 1))

    x = scale("xtick", lambda tick: float(tick.find(".//text").get("x")))
    y = scale("ytick", lambda tick: corners(tick.find(".//path"))[0, 1])
    found = []
    for group in groups(svg, kind):
        points = corners(group.find(".//path"))
        if kind == "band" and (use := group.find(".//use")) is not None:
            points += float(use.get("x")), float(use.get("y"))
        found.append(np.stack([x(points[:, 0]), y(points[:, 1])], axis=1))
    return found


def test_a_report_replaces_only_an_unedited_report(tmp_path):
    run = write_run(tmp_path / "run", [])
    page = report(run)
    first_release = page.read_text().rpartition("\n<!--")[0].replace(__version__, "0.1.0")
    for ours in (page.read_text(), first_release):
        page.write_text(ours)
        report(run)
    for theirs in ("<p>Mine</p>", page.read_text().replace("<footer>", "Notes<footer>")):
        page.write_text(theirs)
        with pytest.raises(UserError, match="is not replaced"):
            report(run)
        assert page.read_text() == theirs


def test_curves_of_several_runs_read_back_from_the_axes(tmp_path):
    first = write_run(tmp_path / "a/out", [*losses(3, 2.5, 1), {"step": 3, "eval_loss": 1.5}])
    second = write_run(tmp_path / "b/out", losses(4, 3, 2, 0.5))
    page = page_of(first, second)
    one, two, evaluation = read_off(page.pictures("Loss")[0])
    np.testing.assert_allclose(one, [(1, 3), (2, 2.5), (3, 1)], atol=0.01)
    np.testing.assert_allclose(two, [(1, 4), (2, 3), (3, 2), (4, 0.5)], atol=0.01)
    np.testing.assert_allclose(evaluation, [(3, 1.5)], atol=0.01)
    assert {"a/out: loss", "b/out: loss", "a/out: eval_loss"} <= set(page.texts)
    assert (first / "report.html").exists()


def test_every_metric_of_a_users_objective_is_charted_with_its_partner(tmp_path):
    bookkeeping = {"epoch": 0.5, "tokens": 9, "optim/step/h.0.w.norm": 1, "sparsity/h.0.w": 0.5}
    records = [
        {"step": 1, "loss": 3, "wins": 0.25, "rewards/margins": -1} | bookkeeping,
        {"step": 2, "loss": 2, "wins": 0.75, "rewards/margins": 2} | bookkeeping,
        {
            "step": 2,
            "eval_wins": 0.5,
            "eval_rewards/margins": 1,
            "eval_tokens": 9,
            "eval_quiz_acc": 1,
        },
    ]
    result = TrainResult("run", 2, list(map(without_per_tensor, records)))
    for page in (page_of(write_run(tmp_path / "run", records)), Page(result._repr_html_())):
        titles = [svg.get("aria-label") for svg in page.pictures("")]
        assert titles == ["Loss", "wins", "rewards/margins", "eval_quiz_acc"]
        training, evaluation = read_off(page.pictures("rewards/margins")[0])
        np.testing.assert_allclose(training, [(1, -1), (2, 2)], atol=0.01)
        np.testing.assert_allclose(evaluation, [(2, 1)], atol=0.01)
    assert [name for name in result.metrics if "/" in name] == [
        "rewards/margins",
        "eval_rewards/margins",
    ]


def test_a_long_run_is_small_and_keeps_its_one_spike(tmp_path):
    records = losses(*[2.0] * 100_000)
    records[61_234]["loss"] = 9.0
    page = page_of(
        write_run(tmp_path / "run", [r | {"grad_norm/h.0.w": r["loss"]} for r in records])
    )
    [band] = read_off(page.pictures("Loss")[0], "band")
    assert tuple(band[band[:, 1].argmax()]) == pytest.approx((61_235, 9), rel=0.01)
    assert len(page.html) < 60_000


def test_a_null_breaks_the_line(tmp_path):
    [svg] = page_of(write_run(tmp_path / "run", losses(3, 2, None, 1, 0))).pictures("Loss")
    assert groups(svg, "line")[0].find("path").get("d").count("M") == 2
    np.testing.assert_allclose(read_off(svg)[0], [(1, 3), (2, 2), (4, 1), (5, 0)], atol=0.01)


def test_a_point_between_two_nulls_gets_a_dot(tmp_path):
    page = page_of(write_run(tmp_path / "run", losses(3, 2, None, 1.5, None, 1, 0)))
    assert [text for text in page.texts if " at step " in text] == ["run: loss 1.5 at step 4"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[], [None], [0], [2.5], [1, 1], [1e-30, 3e38], [2, 1e308], [-1, float("inf"), float("nan")]],
)
def test_degenerate_runs_draw_only_real_coordinates(tmp_path, values):
    records = [
        r | dict.fromkeys(("learning_rate", "grad_norm/h.0.w"), r["loss"]) for r in losses(*values)
    ]
    page = page_of(write_run(tmp_path / "run", records))
    assert not re.search(r"(?<![a-z])(nan|inf)(?![a-gi-z])", re.sub('"data:[^"]*"', "", page.html))
    assert len(page.pictures("Loss")) == (values not in ([], [None]))


def test_a_layers_norm_joins_its_tensors_and_layers_run_from_input_to_output():
    norms = {
        "lm_head.weight": 1,
        "model.norm.weight": 2,
        "model.layers.10.mlp.experts.2.w1.weight": 7,
        "model.layers.2.self_attn.q_proj.lora_A.weight": 3,
        "model.layers.2.mlp.up_proj.lora_B.weight": 4,
        "model.embed_tokens.lora_embedding_A": 6,
    }
    run = RunSummary.of(
        "run", [{"step": 1} | {f"grad_norm/{name}": norm for name, norm in norms.items()}]
    )
    found = [(layer, *series.values) for layer, series in run.layer_norms.items()]
    assert found == [("embed_tokens", 6), ("2", 5), ("10", 7), ("norm", 2), ("lm_head", 1)]


def test_the_heat_map_puts_each_norm_at_its_layer_and_step(tmp_path):
    records = [
        {"step": 1, "grad_norm/h.0.w": 0.01, "grad_norm/h.1.w": 100},
        {"step": 2, "grad_norm/h.0.w": None},
    ]
    [svg] = page_of(write_run(tmp_path / "run", records)).pictures("Gradient norm by layer")
    png = base64.b64decode(svg.find(".//image").get("href").partition(",")[2])
    (least, broken), (greatest, absent) = imread(io.BytesIO(png))
    expected = to_rgba_array([RAMP[0], RAMP[-1], NOT_FINITE])
    np.testing.assert_allclose([least, greatest, broken], expected, atol=0.005)
    assert absent[3] == 0
    labels = {text.text: float(text.get("y")) for text in svg.iter("text")}
    assert labels["layer 0"] < labels["layer 1"]


def test_only_differences_are_marked(tmp_path):
    rates = {"a": 0.1, "b": 0.2}
    runs = [
        write_run(tmp_path / n, losses(1), {"learning_rate": rate, "seed": 7})
        for n, rate in rates.items()
    ]
    page = page_of(*runs, write_run(tmp_path / "bare", losses(1)))
    assert re.findall(r'class="differs">\s*<th>(\w+)', page.html) == ["learning_rate"]
    assert page.html.index("<th>learning_rate<") < page.html.index('class="card run"')
    shown, folded = page.html.split("<details>")
    assert "<th>seed<" in shown
    assert "<th>shuffle<" in folded


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    records = [{"step": 1, "loss": 1, f"grad_norm/{MARKUP}": 1, 'eval_"><img>_acc': 0.5}]
    samples = [
        dict.fromkeys(("prompt", "before", "after"), MARKUP),
        {"prompt": "half a pair: \ud83d"},
    ]
    run = write_run(
        tmp_path / '"><img src=x>', records, {"base_model": MARKUP}, {MARKUP: MARKUP}, samples
    )
    page, in_notebook = page_of(run), Page(TrainResult(MARKUP, 1, records)._repr_html_())
    # Three are in the sample and two in the header; the others are base_model and the layer.
    assert page.texts.count(MARKUP) == 7
    assert in_notebook.texts.count(MARKUP) == 2
    for each in (page, in_notebook):
        assert not each.tags & {"script", "img", "link", "iframe", "a"}
        assert not each.attributes & {"src", "onerror"}
        assert not re.search(r"url\(|@import|https?:|href=\"(?!#|data:)", each.html)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", '{"step": 1}\n{"step\n', "line 2"),
        ("metrics.jsonl", "[1]\n", "line 1"),
        ("run.json", "{", "run.json is damaged"),
        ("samples.json", '{"samples": 3}', "samples.json is damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    run = write_run(tmp_path / "run", losses(1))
    (run / name).write_text(content)
    with pytest.raises(UserError, match=message):
        easydel_like.report(run)


def test_mistaken_paths_lose_nothing(tmp_path):
    run = write_run(tmp_path / "run", losses(1))
    with pytest.raises(UserError, match="Give the output_dir"):
        easydel_like.report(run, tmp_path)
    with pytest.raises(UserError, match="would overwrite"):
        easydel_like.report(run, output=run / "metrics.jsonl")
    assert json.loads((run / "metrics.jsonl").read_text()) == {"step": 1, "loss": 1}


def test_the_command_reads_a_run_in_progress_without_jax(tmp_path):
    run, output = write_run(tmp_path / "run", []), tmp_path / "new/page.html"
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 1.25}\n{"step": 2, "lo')
    code = "import sys; sys.modules['jax'] = None; from easydel_like.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "report", run, "-o", output], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{output}\n", "")
    assert "1.25" in Page(output.read_text()).texts


def test_only_a_report_imports_matplotlib():
    code = "import sys, easydel_like.cli.commands, easydel_like.training.verbs"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'matplotlib' not in sys.modules"], check=True
    )
