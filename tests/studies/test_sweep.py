import json
import shutil

import pytest
from studies.plans import SETTINGS, models_in, write_faulty_method, write_plan
from support import interrupted_at, train_tiny, write_shapes

import afield
from afield.runs.settings import resolve_settings
from afield.storage.run_folder import locked
from afield.studies.sweep.expansion import candidates, expand
from afield.studies.sweep.plan import Search, read_plan

TWO_ROWS = '[compare]\nstylize = ["none", "tfs"]'


def sweep(plan, out, **options):
    return afield.sweep(plan, out, progress=False, **options)


def test_shards_give_the_models_and_table_of_a_serial_sweep(cli, shapes, tmp_path):
    plan = write_plan(tmp_path, shapes, 'holdout = "grey"\nseeds = 2', TWO_ROWS)
    assert cli("sweep", plan, "--out", tmp_path / "serial", "--json").json["done"] == 4

    half = sweep(plan, tmp_path / "shards", shard="2/2")
    assert (half.done, half.waiting) == (2, 2)
    assert "none on grey: seed 0, 1: 1 not run yet" in cli("report", tmp_path / "shards").out
    assert sweep(plan, tmp_path / "shards", shard="1/2").done == 4
    assert models_in(tmp_path / "shards") == models_in(tmp_path / "serial")
    cells = cli("report", tmp_path / "serial", "--json").json
    assert cells == cli("report", tmp_path / "shards", "--json").json

    summaries = [json.loads(p.read_text()) for p in tmp_path.glob("serial/runs/*/summary.json")]
    plain = [each["holdout_accuracy"]["grey"] for each in summaries if each["stylize"] == "none"]
    fixed = {key: cells[0][key] for key in ("dataset", "row", "selection", "holdout", "runs")}
    assert list(fixed.values()) == ["shapes", "none", "validation", "grey", 2]
    assert cells[0]["mean"] == pytest.approx(sum(plain) / 2)


def test_a_longer_plan_and_a_second_start_do_only_what_is_missing(shapes, tmp_path):
    out = tmp_path / "sweep"
    sweep(write_plan(tmp_path, shapes, more='stylize = "tfs"'), out)
    (first,) = out.glob("runs/*/summary.json")
    written = first.stat().st_mtime_ns

    plan = write_plan(tmp_path, shapes, more=TWO_ROWS)
    with interrupted_at(1):
        sweep(plan, out)
    status = afield.sweep_status(out)
    assert (status.done, status.waiting, status.failed) == (1, 1, 0)
    (other,) = set(out.glob("runs/*")) - {first.parent}
    with locked(other):
        assert sweep(plan, out).running == 1
    assert sweep(plan, out).done == 2 and first.stat().st_mtime_ns == written


def test_a_failed_run_is_recorded_and_the_others_go_on(cli, shapes, tmp_path):
    method = write_faulty_method(tmp_path, "raise")
    plan = write_plan(tmp_path, shapes, more=f'[compare]\nmethod = ["{method}", "erm"]')
    assert cli("sweep", plan, "--out", tmp_path / "out").code == 1
    status = cli("status", tmp_path / "out")
    assert "1 done, 0 running, 1 failed" in status.out and "out of memory" in status.out
    assert "seed 0: 1 failed" in cli("report", tmp_path / "out").out

    (tmp_path / "fault").unlink()
    assert cli("sweep", plan, "--out", tmp_path / "out", "--json").json["done"] == 2


def test_only_the_chosen_model_is_kept(shapes, tmp_path):
    search = "[search]\noptim.fresh_lr = [0, 0.003, 1e-6]"
    sweep(write_plan(tmp_path, shapes, 'holdout = "grey"\nkeep = "chosen"', search), tmp_path)
    runs = {p.parent.name: json.loads(p.read_text()) for p in tmp_path.glob("runs/*/summary.json")}
    (kept,) = models_in(tmp_path)
    assert len(runs) == 3
    assert runs[kept]["validation_accuracy"] == max(r["validation_accuracy"] for r in runs.values())
    assert afield.report(tmp_path).cells[0].mean == runs[kept]["holdout_accuracy"]["grey"]


def test_leave_one_out_adds_a_run_without_each_source(shapes, tmp_path):
    plan = write_plan(tmp_path, shapes, 'holdout = "grey"\nleave_one_out = true')
    assert sweep(plan, tmp_path).done == 4
    cells = [cell for cell in afield.report(tmp_path).cells if not cell.is_average]
    assert [cell.selection for cell in cells] == ["validation", "leave-one-out", "oracle"]
    assert all(cell.runs == 1 and not cell.missing for cell in cells)


def test_a_dry_run_counts_and_writes_nothing(cli, shapes, tmp_path):
    more = f"{TWO_ROWS}\n[search]\nstyle.layers = [1, 2]\nstyle.rate = [0.1, 0.3, 0.5]"
    plan = write_plan(tmp_path, shapes, "seeds = 3", more)
    status = cli("sweep", plan, "--out", tmp_path / "out", "--dry-run", "--json").json
    assert status["runs"] == 3 * 4 * (1 + 6)  # The grid means nothing without stylization.
    assert status["seconds"] > 0 and 84 * 0.5e6 < status["disk_bytes"] < 84 * 2e6
    assert not (tmp_path / "out").exists()


def test_changed_data_is_refused(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "shapes")
    sweep(plan := write_plan(tmp_path, "shapes"), tmp_path / "out")
    (data / "red/bar/0.png").unlink()
    with pytest.raises(afield.AfieldError, match="has changed since the sweep"):
        sweep(plan, tmp_path / "out")


@pytest.mark.parametrize(
    ("top", "more", "cause"),
    [
        ("seed = 3", "", "Did you mean 'seeds'?"),
        ("seeds = 0", "", "seeds must be a count"),
        ('holdout = "gray"', "", "Did you mean 'grey'?"),
        ("", "seed = 1", "Write `seeds` at the top"),
        ("", '[compare]\nstylize = ["none", "atsf"]', "Did you mean 'atfs'?"),
        ("", '[compare]\nstylize = "tfs"', "must be a list"),
        ("", '[compare]\nstylize = ["none", "mixstyle"]', "needs a timm CNN"),
        ("", "[search]\naugment.flip = [0.5, 2]", "at most 1"),
        ("", "[search]\nmethod.irm_lambda = [1, 2]", "applies to no row"),
        ('baseline = "ERM"', TWO_ROWS, "Unknown baseline row"),
        ("seeds = 100000", TWO_ROWS, "over the limit"),
    ],
)
def test_the_whole_plan_is_checked_before_the_first_run(top, more, cause, cli, shapes, tmp_path):
    result = cli("sweep", write_plan(tmp_path, shapes, top, more), "--out", tmp_path / "out")
    assert result.code == 2 and cause in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1"])
def test_a_wrong_shard_is_refused(shard):
    with pytest.raises(afield.AfieldError, match="i from 1 to n"):
        afield.sweep("plan.toml", "out", shard=shard)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_is_the_same_plan(encoding, shapes, tmp_path):
    clean = write_plan(tmp_path, shapes, more=TWO_ROWS)
    (tmp_path / "saved.toml").write_text(clean.read_text(), encoding, newline="\r\n")
    assert read_plan(tmp_path / "saved.toml") == read_plan(clean)


def test_random_draws_are_domainbeds():
    base = resolve_settings({"recipe": "domainbed"})
    defaults, drawn = candidates(Search(draws=2), base, {}, seed=1, dataset="vlcs")
    assert defaults == {}
    assert drawn == {
        "optim.lr": 2.2352558725944602e-05,
        "train.batch_size": 8,
        "optim.weight_decay": 1.9967320578799288e-06,
        "model.dropout": 0.5,
    }


@pytest.mark.parametrize(
    ("protocol", "sources", "holdout"),
    [("single-source", ("a",), ("b", "c")), ("within-domain", ("a",), ())],
)
def test_other_protocols_train_on_the_columns_domain(protocol, sources, holdout, tmp_path):
    (tmp_path / "plan.toml").write_text(f'data = "pacs"\nprotocol = "{protocol}"\n{SETTINGS}')
    runs, _ = expand(read_plan(tmp_path / "plan.toml"), {"pacs": ["a", "b", "c"]})
    roles = runs[0].settings().domains
    assert (len(runs), roles.sources, roles.holdout) == (3, sources, holdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tfs-vit-figure4", "convtran-table6"])
def test_a_shipped_plan_passes_its_smoke_run(name, cli, tmp_path):
    status = cli("sweep", name, "--out", tmp_path, "--smoke", "--json").json
    assert status["smoke"] and status["done"] == status["runs"]
    assert "the figures mean nothing" in cli("report", tmp_path, "--published").out
    cells = cli("report", tmp_path, "--json").json
    assert {cell["row"] for cell in cells} == {row.label for row in read_plan(name).rows}
    assert all(cell["mean"] is not None for cell in cells)


def test_an_edited_row_is_trained_again_and_a_renamed_one_is_not(shapes, tmp_path):
    def runs(rows):
        afield.sweep(write_plan(tmp_path, shapes, more=rows), tmp_path / "out", progress=False)
        places = json.loads((tmp_path / "out/sweep.json").read_text())["places"]
        return [place["run"] for place in places]

    first = runs('[[rows]]\nlabel = "a"')
    assert runs('[[rows]]\nlabel = "b"\noptim.name = "adamw"') == first
    assert runs('[[rows]]\nlabel = "b"\noptim.name = "sgd"') != first
    assert runs('[[rows]]\nlabel = "b"') == first
    assert len(models_in(tmp_path / "out")) == 2


def test_runs_of_a_method_that_has_changed_are_not_reused(shapes, tmp_path):
    plan = write_plan(tmp_path, shapes, more=f'method = "{write_faulty_method(tmp_path)}"')
    for _ in range(2):
        assert afield.sweep(plan, tmp_path / "out", progress=False).done == 1
    code = tmp_path / "faulty.py"
    code.write_text(code.read_text().replace("== 2", "== 20"))
    with pytest.raises(afield.AfieldError, match="method's code changed since 1 run"):
        afield.sweep(plan, tmp_path / "out", progress=False)


def test_the_report_names_the_model_that_was_kept(shapes, tmp_path):
    top, search = 'holdout = "grey"\nkeep = "chosen"', "[search]\noptim.clip = [1e-9, 1]"
    afield.sweep(write_plan(tmp_path, shapes, top, search), tmp_path / "out", progress=False)
    chosen = afield.report(tmp_path / "out").cells[0].chosen[0]
    assert list(models_in(tmp_path / "out")) == [chosen["run"]]
    config = json.loads((tmp_path / "out/runs" / chosen["run"] / "config.json").read_text())
    assert chosen["searched"] == {"optim.clip": config["settings"]["optim"]["clip"]}


def test_domains_may_have_commas_and_brackets(tmp_path):
    names = ["A", "B", "C", "Köln (DE)", "Leeds, UK"]
    data = write_shapes(tmp_path / "data", {name: (40 * i,) * 3 for i, name in enumerate(names)}, 3)
    plan = write_plan(tmp_path, data, 'holdout = "Köln (DE)"', 'source = "Leeds, UK"')
    assert afield.sweep(plan, tmp_path / "out", smoke=True, progress=False).done == 1
    (tmp_path / "mine.toml").write_text('holdout = "Leeds, UK"')
    run = train_tiny(data, tmp_path / "run", None, steps=0, config=tmp_path / "mine.toml")
    assert list(run.holdout_accuracy) == ["Leeds, UK"]
    plan = write_plan(tmp_path, data, 'protocol = "single-source"', 'source = "A"')
    with pytest.raises(afield.AfieldError, match="Leave out `source`"):
        afield.sweep(plan, dry_run=True)
