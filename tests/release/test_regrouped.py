"""e08a909's work keeps its split, although more groups are found in the same data today."""

import json
import shutil
from pathlib import Path

import pytest
from release.compare import read_json

import afield
from afield.data.settings import DataSettings
from afield.runs.inputs import RunInputs
from afield.storage.run_folder import RunFolder

pytestmark = pytest.mark.parametrize("release", [Path(__file__).parent / "e08a909"], indirect=True)


@pytest.fixture
def table(release):
    """The release's images, with columns that it took for nothing."""
    rows = [
        f"{path},{path.parts[1]},{path.parts[2]},{path.parts[1]}{int(path.stem) // 4},{number // 2}"
        for number, path in enumerate(sorted(Path("data").glob("*/*/*.png")))
    ]
    Path("data.csv").write_text("\n".join(["path,domain,label,participant_id,shot", *rows]))
    return {"data": "data.csv"}


def test_runs_are_read_and_continued(release, table, caplog):
    for name in ("run", "interrupted"):
        run = afield.train(out=name, **release[name]["options"] | table)
        assert f"{name} keeps the split that it began with" in caplog.text
        assert run.summary["holdout_images"] == release[name]["summary"]["holdout_images"]
    sizes = RunFolder("interrupted").read_config()["data"]["images"]["validation"]
    assert run.summary["validation_scores"]["images"]["source validation"] == sum(sizes.values())

    Path("data/red/bar/0.png").write_bytes(Path("data/red/bar/1.png").read_bytes())
    with pytest.raises(afield.AfieldError, match="has changed"):
        afield.train(out="run", **release["run"]["options"] | table)


def test_a_run_keeps_a_column_that_another_now_outranks(release, table):
    Path("data.csv").write_text(Path("data.csv").read_text().replace("shot", "Slide ID"))
    settings, config = DataSettings(group_column="Slide ID"), read_json("run/config.json")
    screener = RunInputs.open("data.csv", settings).screener
    config["data"]["fingerprints"] = screener.screen(settings, screener.listed.domains).fingerprints
    Path("run/config.json").write_text(json.dumps(config))
    summary = read_json("run/summary.json")
    assert afield.train(out="run", **release["run"]["options"] | table).summary == summary


def test_a_new_run_is_refused_once_its_groups_change(release, table):
    options = release["run"]["options"] | {"steps": 0}
    afield.train(out="new", **options)
    with pytest.raises(afield.AfieldError, match="has changed"):
        afield.train(out="new", **options | table)


@pytest.mark.parametrize("name", ["crossval", "kfold"])
def test_a_cross_validation_keeps_its_folds_and_leaves_no_copies(release, table, name):
    shutil.rmtree(max(Path(name, "folds").iterdir()))
    for _ in range(2):
        result = afield.crossval(out=name, **release[name]["options"] | table | {"adapt": False})
    assert not list(Path(name).glob("*.kept-*"))
    if name == "kfold":
        stored = Path(__file__).parent / "e08a909/kfold/images.csv"
        assert folds_in(Path("kfold/images.csv")) == folds_in(stored)
        assert "ignores the groups from the column 'participant_id'" in result.warnings[0]


def folds_in(images):
    rows = [line.split(",") for line in images.read_text().splitlines()]
    return {Path(row[0]): row[rows[0].index("fold")] for row in rows}


def test_an_edited_table_of_a_stored_kfold_is_kept(release):
    images = Path("kfold/images.csv")
    images.write_text(edited := images.read_text().replace(",bar,bar,", ",box,bar,", 1))
    afield.crossval(out="kfold", **release["kfold"]["options"])
    assert [path.read_text() for path in Path("kfold").glob("*.kept-*")] == [edited]


def test_a_sweep_does_only_its_missing_run(release, table):
    plan = Path("plan.toml")
    plan.write_text(plan.read_text().replace('data = "data"', 'data = "data.csv"'))
    assert afield.sweep(plan, "sweep").done == 4
    assert len(list(Path("sweep/runs").iterdir())) == 4


def test_a_run_in_the_default_folder_is_read_with_its_own_settings(release):
    for path in Path("data").glob("*/*/*.png"):
        path.rename(path.with_stem(f"clip{int(path.stem) // 4}_frame_{path.stem}"))
    settings, config = DataSettings(groups_from_names=False), read_json("run/config.json")
    screener = RunInputs.open("data", settings).screener
    config["data"]["fingerprints"] = screener.screen(settings, screener.listed.domains).fingerprints
    Path("run/config.json").write_text(json.dumps(config))
    shutil.copytree("run", "runs/grey")
    assert afield.train(**release["run"]["options"]).summary == read_json("run/summary.json")
