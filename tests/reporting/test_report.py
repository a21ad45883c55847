import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, find_checkpoint, load_splits, read_curve, write_captioned_shapes
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin

import clipmini
from clipmini.data.readers.shapes import POSITIONS, draw_shape
from clipmini.evaluation.classification import compute_wilson_interval
from clipmini.evaluation.splits import embed_split
from clipmini.inference.saliency import compute_saliency_map
from clipmini.reporting import figures, fonts
from clipmini.reporting.comparison import match_validation_steps
from clipmini.reporting.examples import RetrievalExamples


def test_report_matches_training_and_compares_runs(run_cli, tiny):
    run_cli(*tiny, "--trainer.default_root_dir=<b>$a$")
    run_cli(*tiny, "--data.batch_size=8")
    first, second = find_checkpoint("."), find_checkpoint("<b>$a$")
    second.parents[2].rename(second.parents[2].with_name("<script>$^$"))
    run_cli("report", "--ckpt_path", first, find_checkpoint("<b>$a$"), "--output=out")
    metrics, page = json.loads(Path("out/metrics.json").read_text()), Path("out/report.html").read_text()
    assert metrics["runs"][0]["scores"]["loss"] == pytest.approx(read_curve(first, "val/loss")[-1][1], abs=1e-4)
    assert [row["step"] for row in metrics["matched_steps"]][-2:] == [22, 22]
    assert page.count('src="data:image/') == page.count("src=")
    assert len(list(Path("out").glob("*.png"))) == 7
    assert [run["label"] for run in metrics["runs"]] == ["tiny, data.batch_size 8", "tiny, data.batch_size 12"]
    assert "<td>data.batch_size</td><td>8</td><td>12</td>" in page
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_figures_do_not_parse_captions(shapes_model):
    table = write_captioned_shapes(Path("mine")) / "captions.csv"
    table.write_text(re.sub(r"png,", r"png,$\\bad^$ ", table.read_text()))
    split = load_splits("mine").val
    figure = figures.draw_similarity_matrix(RetrievalExamples(embed_split(clipmini.load(shapes_model), split), split))
    assert figures.render_array(figure).std() > 0
    assert sum("$\\bad^$" in text.get_text() for text in figure.texts) == len(split)


def test_page_is_responsive_and_escapes_captions(run_cli, tiny, page):
    table = write_captioned_shapes(Path("mine")) / "captions.csv"
    table.write_text(table.read_text().replace("png,", f"png,<b>犬 कुत्ता {'long' * 30} "))
    for rate in (0.001, 0.002):
        run_cli(*tiny, "--data.source=mine", f"--model.lr={rate}")
    run_cli("report", "--ckpt_path", *Path().glob("lightning_logs/*/*/checkpoints/best.ckpt"), "--output=out")
    page.goto(Path("out/report.html").absolute().as_uri())
    assert page.get_by_text("<b>犬 कुत्ता").count() > 20
    for width in (360, 390, 800, 1024, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("caption", ["一只黑色的狗在雪地里奔跑" * 5, "WWWW MMMM " * 20, "🐕" * 50, "x" * 200])
def test_captions_are_wrapped_to_measured_width(caption):
    canvas = figures.Canvas(300, 100, "")
    canvas.draw_caption(0, 50, caption, 200, 3, weight="bold")
    figures.render_array(canvas.figure)
    text = canvas.figure.texts[-1]
    assert 150 < text.get_window_extent().width <= 204
    assert text.get_text().count("\n") == 2


def test_emoji_without_font_is_written_as_its_name(monkeypatch):
    find_family = fonts._find_family
    monkeypatch.setattr(fonts, "_find_family", lambda character: find_family(character) if character < "🀀" else None)
    text = fonts.wrap_text("a 🐕 ☺ 🇫🇷 👩‍🚀", max_width=50, max_lines=1)
    assert text == "a :dog: ☺ :France: :woman_astronaut:"


def test_worst_failures_exclude_correct_results(run_cli, shapes_model):
    run_cli("report", "--ckpt_path", shapes_model, "--output=out")
    scores = json.loads(Path("out/metrics.json").read_text())["runs"][0]["scores"]
    failures = Path("out/report.html").read_text().partition("The worst failures")[2]
    assert not re.search(r"rank(s)? 1\b", failures)
    assert ("There are none" in failures) == (scores["rsum"] == 6)


def test_copied_checkpoint_has_true_reason_for_missing_table(run_cli, shapes_model):
    run_cli("report", "--ckpt_path", shapes_model, shutil.copy(shapes_model, "copy.ckpt"), "--output=out")
    assert "outside its run directory has no curves" in Path("out/report.html").read_text()


def test_running_tensorboard_finds_projector(tiny, image_directory):
    multiplexer, root = EventMultiplexer(), str(Path("lightning_logs").absolute())
    plugin = ProjectorPlugin(TBContext(logdir=root, data_provider=MultiplexerDataProvider(multiplexer, root)))

    def reload_configs(*_):
        multiplexer.AddRunsFromDirectory(root).Reload()
        plugin._update_configs()

    module, data, trainer = clipmini.recipe(TINY, {"data.source": image_directory, "pictures": True})
    module.on_train_epoch_end = reload_configs
    trainer.fit(module, data)
    assert not plugin._configs
    reload_configs()
    assert list(plugin._configs) == ["tiny/version_0"]


def test_saliency_map_locates_queried_shape(shapes_model):
    model = clipmini.load(shapes_model)
    for red, blue in itertools.permutations([0, 2, 4, 8], 2):
        pixels = np.asarray(draw_shape("red", "circle", POSITIONS[red])) | np.asarray(
            draw_shape("blue", "square", POSITIONS[blue])
        )
        for query, position in zip(model.encode_texts(["red circle", "blue square"]), (red, blue), strict=True):
            assert compute_saliency_map(model, pixels, query).reshape(3, 4, 3, 4).mean((1, 3)).argmax() == position


def test_intervals_and_matched_steps_known_answers():
    assert compute_wilson_interval(0.2, 1000) == pytest.approx((0.1764, 0.2259), abs=1e-4)
    tags = ("val/loss", "val/acc", "val/rsum")
    rows = match_validation_steps({"a": dict.fromkeys(tags, {10: 1, 30: 3}), "b": dict.fromkeys(tags, {20: 5, 40: 7})})  # noqa: RUF024
    assert [(r["step"], r["val/acc"], r["interpolated"]) for r in rows] == [
        *[(20, 2, True), (20, 5, False)],
        *[(30, 3, False), (30, 6, True)],
    ]
