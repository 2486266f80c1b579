import csv
import io
import json
import re
import shutil

import pytest
from PIL import Image
from scipy import stats
from studies.plans import write_plan
from support import train_tiny, write_shapes

import afield

RULES = ("validation", "leave-one-out", "oracle")


def test_every_figure_that_domainbed_prints(cli, shared):
    folder = shared / "data/domainbed-sweep"
    lines = [line for line in (folder / "expected.txt").read_text().splitlines() if "ERM" in line]
    cells = cli("report", folder / "runs", "--json").json
    for rule, by_domain, overall in zip(RULES, lines[::2], lines[1::2], strict=True):
        own = [cell for cell in cells if cell["selection"] == rule]
        printed = [f"{100 * cell['mean']:.1f} +/- {100 * cell['error']:.1f}" for cell in own]
        assert printed == re.findall(r"\d+\.\d \+/- \d\.\d", by_domain + overall)


def record(folder, algorithm, seed, curve, draw=0, held=(0,), dataset="Toy"):
    """A DomainBed run on three domains. `curve` has each step's (in, out) accuracies by domain."""
    run = folder / f"{dataset}-{len(list(folder.iterdir()))}"
    run.mkdir()
    arguments = {"dataset": dataset, "algorithm": algorithm, "test_envs": list(held)}
    arguments |= {"trial_seed": seed, "hparams_seed": draw}
    lines = [
        {"args": arguments, "step": step}
        | {f"env{i}_in_acc": inside for i, (inside, _) in enumerate(figures)}
        | {f"env{i}_out_acc": outside for i, (_, outside) in enumerate(figures)}
        for step, figures in enumerate(curve)
    ]
    (run / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (run / "done").touch()
    return run


def scoring(test, validation=0.5, reserved=0.5):
    return [(test, reserved), (1, validation), (1, validation)]


def test_each_rule_chooses_as_it_should(tmp_path):
    record(tmp_path, "ERM", 0, [scoring(0.1, validation=0.9), scoring(0.2, reserved=0.1)])
    record(tmp_path, "ERM", 0, [scoring(0.3, reserved=1), scoring(0.4, reserved=0.2)], draw=1)
    for draw, by_step in enumerate([(0.5, 0.6), (0.7, 0.4)]):
        for other in (1, 2):
            curve = [[(0, 0), (each, 0), (each, 0)] for each in by_step]
            record(tmp_path, "ERM", 0, curve, draw, held=(0, other))
    chosen = {c.selection: c.mean for c in afield.report(tmp_path).cells if c.holdout == "env0"}
    assert chosen == {"validation": 0.1, "leave-one-out": 0.3, "oracle": 0.4}


NASTY = "=a_b & <i>x</i> | 5% $\\input{x}$"
RESULTS = {"ERM": [0.50, 0.60, 0.70], NASTY: [0.53, 0.61, 0.75]}


@pytest.fixture
def study(tmp_path):
    (folder := tmp_path / "study").mkdir()
    for algorithm, accuracies in RESULTS.items():
        for seed, accuracy in enumerate(accuracies):
            for dataset in ("One", "Two"):
                record(folder, algorithm, seed, [scoring(accuracy)], dataset=dataset)
    return folder


def test_differences_are_paired_by_seed(study):
    cell = next(cell for cell in afield.report(study).cells if cell.row == NASTY)
    paired = stats.ttest_rel(RESULTS[NASTY], RESULTS["ERM"]).confidence_interval()
    assert (cell.baseline, cell.difference) == ("ERM", pytest.approx(0.03))
    assert cell.difference_interval == pytest.approx(tuple(paired))
    assert cell.error == pytest.approx(stats.sem(RESULTS[NASTY], ddof=0))
    assert afield.report(study, baseline=NASTY).cells[0].difference == pytest.approx(-0.03)


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        ("table.md", r"=a_b \& \<i\>x\</i\> \| 5% \$\\input{x}\$"),
        ("table.tex", r"=a\_b \& \textless{}i\textgreater{}x"),
        ("table.tex", r"5\% \$\textbackslash{}input\{x\}\$"),
        ("table.html", "=a_b &amp; &lt;i&gt;x&lt;/i&gt;"),
    ],
)
def test_names_stay_text_and_the_oracle_is_labelled(name, escaped, cli, study, tmp_path):
    assert cli("report", study, "--output", tmp_path / name).code == 0
    text = (tmp_path / name).read_text()
    assert escaped in text and NASTY not in text
    assert "ORACLE" in text and "All data sets" in text


def test_csv_and_plots(cli, study, tmp_path):
    result = cli("report", study, "--format", "csv", "--plots", tmp_path / "plots")
    assert {row["row"] for row in csv.DictReader(io.StringIO(result.out))} == {"ERM", f"'{NASTY}"}
    assert Image.open(tmp_path / "plots/One.png").width > 500


def test_damage_is_named_and_skipped_and_a_gap_is_explained(cli, study):
    whole = cli("report", study, "--json").json
    with (study / "One-0/results.jsonl").open("a") as file:
        file.write('{"args": {"data')
    (study / "notes").mkdir()
    result = cli("report", study, "--json")
    assert result.json == whole
    assert "Line 2 of" in result.err and "notes is no run" in result.err

    shutil.rmtree(study / "One-0")
    (study / "Two-1/done").unlink()
    table = cli("report", study, "--selection", "validation").out
    assert "ERM on env0: seed 0: 1 unfinished" in table and "65.0 ± 3.5" in table


def test_loose_runs_are_grouped_by_what_sets_them_apart(shapes, tmp_path):
    runs = {
        (style, seed): train_tiny(shapes, tmp_path / f"{style}{seed}", stylize=style, seed=seed)
        for style, seed in (("none", 0), ("none", 1), ("tfs", 0))
    }
    cells = {cell.row: cell for cell in afield.report(tmp_path).cells if cell.holdout == "grey"}
    assert (cells["none"].runs, cells["tfs"].runs, cells["tfs"].error) == (2, 1, None)
    assert cells["tfs"].mean == runs["tfs", 0].holdout_accuracy["grey"]
    with pytest.raises(afield.AfieldError, match="allow only the selection by validation"):
        afield.report(tmp_path, selection="oracle")


def test_a_folder_without_runs_is_refused(cli, tmp_path):
    for folder, cause in ((tmp_path, "no finished run"), (tmp_path / "gone", "no folder")):
        result = cli("report", folder)
        assert result.code == 2 and cause in result.err


def test_unlike_runs_are_not_taken_for_seeds(shapes, tmp_path):
    colours = {"red": (200, 0, 0), "average": (0, 200, 0), "grey": (99, 99, 99)}
    other, runs = write_shapes(tmp_path / "shapes", colours, per_class=5), tmp_path / "runs"
    train_tiny(shapes, runs / "a", steps=0)
    train_tiny(shapes, runs / "b", ["grey", "red"], steps=0, seed=1)
    train_tiny(other, runs / "c", ["grey", "average"], steps=0, seed=2)
    afield.sweep(write_plan(tmp_path, shapes), runs / "smoke", smoke=True, progress=False)
    report = afield.report(runs)
    cells = [cell for cell in report.cells if cell.holdout == "grey"]
    assert [(cell.dataset, list(cell.by_seed)) for cell in cells] == [
        ("shapes", [0]),
        ("shapes", [1]),
        ("shapes (2)", [2]),
    ]
    assert "smoke is a sweep" in report.skipped[0] and "average (domain)" in report.render()


def rows_of(tmp_path, results):
    for algorithm, accuracies in results.items():
        for seed, accuracy in enumerate(accuracies):
            record(tmp_path, algorithm, seed, [scoring(accuracy)])
    return afield.report(tmp_path, selection="validation")


def test_paired_tests_with_holms_correction(tmp_path):
    results = {
        "ERM": [0.50, 0.60, 0.70, 0.55],
        "A": [0.56, 0.65, 0.76, 0.60],
        "B": [0.53, 0.61, 0.75, 0.58],
        "C": [0.47, 0.59, 0.66, 0.53],
    }
    report = rows_of(tmp_path, results)
    cells = {cell.row: cell for cell in report.cells if cell.is_average}
    a, b, c = (stats.ttest_rel(results[row], results["ERM"]).pvalue for row in "ABC")
    assert a < c < b < 2 * c  # So B's adjusted value is raised to C's.
    assert [cells[row].p_value for row in "ABC"] == pytest.approx([a, b, c])
    assert [cells[row].p_holm for row in "ABC"] == pytest.approx([3 * a, 2 * c, 2 * c])
    assert cells["ERM"].p_holm is None and f"{2 * c:.3f}" in report.render()


def test_equal_differences_give_no_interval_and_none_is_a_point(tmp_path):
    results = {"ERM": [0.5, 0.6], "Even": [0.483, 0.583], "Close": [0.48301, 0.58302]}
    report = rows_of(tmp_path, results | {"Wild": [0.9, 0.3]})
    cells = {cell.row: cell for cell in report.cells if cell.is_average}
    assert (cells["Even"].difference_interval, cells["Even"].p_value) == (None, None)
    assert cells["Wild"].difference_interval == (-1, 1)
    text = report.render()
    assert "[-1.7, -1.7]" not in text and "[-1.8, -1.6]" in text and "give no interval" in text


def test_the_best_is_bold_and_each_table_has_a_label(study):
    report = afield.report(study, selection="validation")
    latex = report.render("latex")
    assert re.findall(r"\\textbf\{(\S+)", latex) == ["63.0"] * 7
    assert re.findall(r"\\label\{tab:(.*)\}", latex) == [
        "one-validation",
        "two-validation",
        "all-data-sets-validation",
    ]
    assert report.render("markdown").count("**63.0 ± 5.2**") == 7
    assert report._repr_html_().count("<b>63.0 ± 5.2</b>") == 7
    assert "<html" not in report._repr_html_() and NASTY not in report._repr_html_()


def test_a_report_as_a_data_frame(study):
    frame = afield.report(study, selection="validation").to_pandas()
    wide = frame[frame.dataset == "One"].pivot(index="row", columns="holdout", values="mean")
    assert wide.loc[NASTY, "env0"] == pytest.approx(0.63)


@pytest.mark.parametrize(
    ("math", "label"),
    [("true", r"a\_b $\alpha_1 < 2$ \$5\%\$"), ("false", r"a\_b \$\textbackslash{}alpha\_1")],
)
def test_labels_hold_formulas_where_the_plan_says_so(math, label, shapes, tmp_path):
    rows = "[[rows]]\nlabel = 'a_b $\\alpha_1 < 2$ $5%$'\nsteps = 0"
    plan = write_plan(tmp_path, shapes, f'holdout = "grey"\nmath = {math}', rows)
    afield.sweep(plan, tmp_path / "out", progress=False)
    assert label in afield.report(tmp_path / "out").render("latex")


def test_a_cell_whose_run_went_wrong_is_marked(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "run") / "summary.json"
    assert "!" not in afield.report(tmp_path).render()
    trouble = {"training_warnings": ["Training diverged."], "holdout_unscored": {"grey": 2}}
    path.write_text(json.dumps(trained.summary | trouble))
    text = afield.report(tmp_path).render()
    assert f"{100 * trained.holdout_accuracy['grey']:.1f}!" in text
    assert "on grey. Seed 0: Training diverged. Seed 0: 2 unreadable image(s) of grey" in text
