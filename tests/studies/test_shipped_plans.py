"""Printing and extending the papers' plans."""

import pytest

import afield
from afield.methods.registry import find_method
from afield.runs.prepare import check_batches
from afield.studies.sweep.expansion import expand
from afield.studies.sweep.plan import read_plan, shipped_plans
from afield.studies.sweep.preflight import check_runs, dataset_info
from afield.studies.sweep.smoke import shrink


def plan_of(tmp_path, text):
    (tmp_path / "plan.toml").write_text(text)
    return read_plan(tmp_path / "plan.toml")


def test_a_printed_plan_is_that_plan(cli, tmp_path):
    assert plan_of(tmp_path, cli("list", "convtran-table1").out) == read_plan("convtran-table1")
    assert cli("list", "convtran-table2", "--json").json["plan"]["data"] == "officehome"
    assert "Did you mean 'convtran-table" in cli("list", "convtran-tabel1").err


def test_extending_changes_and_adds_rows_and_keeps_the_rest(tmp_path):
    text = """
        extends = "convtran-table1"
        seeds = 2
        only_rows = ["ResTran-18", "JiGen", "Mine"]
        [settings]
        model.backbone = "resnet34"
        [[rows]]
        label = "JiGen"
        train.batch_size = 16
        [[rows]]
        label = "Mine"
        method = "mine.py:Mine"
    """
    plan = plan_of(tmp_path, text)
    first, jigen, mine = (row.settings for row in plan.rows)
    assert plan.seeds == (0, 1) and plan.published == read_plan("convtran-table1").published
    assert plan.settings == {"recipe": "convtran", "model.backbone": "resnet34"}
    assert first["model.backbone"] == "restran18"
    assert (jigen["method.name"], jigen["train.batch_size"]) == ("jigen", 16)
    assert mine["method.name"] == f"{tmp_path / 'mine.py'}:Mine"


def test_extending_with_fewer_data_sets(tmp_path):
    plan = plan_of(tmp_path, 'extends = "tfs-vit-table1"\ndata = "vlcs"')
    assert list(plan.datasets) == list(plan.per_data) == ["vlcs"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "convtran-tabel1"', "Did you mean 'convtran-table"),
        ("extends = [1]", "Unknown plan to extend"),
        ('extends = "convtran-table1"\nonly_rows = "Jigsaw"', "Did you mean 'JiGen'"),
        ('extends = "convtran-table1"\nrows = 3', "rows must be tables"),
    ],
)
def test_a_wrong_extension_is_refused(text, cause, tmp_path):
    with pytest.raises(afield.AfieldError, match=cause):
        plan_of(tmp_path, text)


@pytest.mark.parametrize("table", [1, 2, 3])
def test_every_published_row_of_convtrans_tables_can_run(table, tmp_path):
    plan = plan_of(tmp_path, f'extends = "convtran-table{table}"\nseeds = 1\nholdout = "a"')
    assert {row.label for row in plan.rows} == set(plan.published)
    for run in expand(plan, dict.fromkeys(plan.datasets, "abcd"))[0]:
        check_batches(run.settings(), sources=3)


@pytest.mark.parametrize("name", shipped_plans())
def test_every_row_of_a_shipped_plan_has_a_model_that_can_be_built(name, tmp_path):
    plan = shrink(read_plan(name), tmp_path)
    datasets = {each: dataset_info(plan, each, dry_run=True) for each in plan.datasets}
    runs, places = expand(plan, {each: list(found.sizes) for each, found in datasets.items()})
    check_runs(runs, datasets, {}, dry_run=True)
    assert {place.row for place in places} == {row.label for row in read_plan(name).rows}


def test_methods_are_listed_by_family_with_what_their_classes_need(cli):
    listed = cli("list", "methods", "--json").json
    assert list(listed["method_details"]) == list(listed["methods"])
    for name, details in listed["method_details"].items():
        needs = find_method(name).needs
        stated = {
            "a batch from each domain": needs.by_domain,
            "two sources": needs.sources == 2,
            "three sources": needs.sources == 3,
            "two images per domain": needs.batch_size == 2,
            "a class token": needs.class_token,
            "a backbone with known stages or blocks": needs.activations,
            "second derivatives": needs.second_order,
            "at most eight sources": needs.max_sources == 8,
        }
        assert set(details["needs"]) == {need for need in stated if stated[need]}, name
    assert "Gradient matching fish D S" in " ".join(cli("list", "methods").out.split())
