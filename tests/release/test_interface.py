"""A release's interface may grow. What goes, moves or changes its default is in CHANGELOG.md."""

import json
import re
import shlex

import pytest
from release.compare import is_announced
from release.interface import (
    breaking_changes,
    describe_api,
    describe_commands,
    key_paths,
    public_instances,
)

import afield


def assert_announced(old, new):
    changes = [" ".join(each) for each in breaking_changes(old, new) if not is_announced(each[0])]
    assert not changes, "\n".join(changes)


def test_commands_keep_their_arguments_and_flags(release, cli):
    now = describe_commands(lambda *arguments: cli(*arguments).out)
    assert_announced(release["interface"]["commands"], now)


def test_public_names_keep_their_signatures_and_attributes(release):
    now = describe_api(public_instances("run"))
    # Programs read an assessment's fields by name, and never build one.
    assert_announced(release["interface"]["api"] | {"Assessment": None}, now)
    assert set(release["interface"]["api"].get("Assessment", ())) <= set(now["Assessment"])


def test_methods_keep_their_settings_and_defaults(release, cli):
    for method, expected in release["interface"]["method_settings"].items():
        now = cli("list", method, "--json").json["settings"]
        assert {key: now[key]["default"] for key in expected} == expected, method


def test_settings_keep_their_names(release, cli):
    now = cli("list", "settings", "--json").json["settings"]
    gone = [key for key in release["interface"].get("settings", ()) if key not in now]
    assert [key for key in gone if not is_announced(key)] == []


def test_json_outputs_keep_their_keys(release, cli):
    gone = {}
    for command, keys in release["interface"]["json_keys"].items():
        words = shlex.split(re.sub(r" --set edition=\d", "", command))
        for path in set(keys) - key_paths(cli(*words, "--json").json):
            if not any(map(is_announced, path.replace("[]", "").split("/"))):
                gone.setdefault(words[0], []).append(path)
    assert not gone, json.dumps(gone)


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2, **more: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, new=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_only_additions_count_as_compatible(later, breaks, monkeypatch):
    monkeypatch.setattr(afield, "__all__", ["example"])
    monkeypatch.setattr(afield, "example", lambda a, b=1, *, c=2: None, raising=False)
    before = describe_api([])
    monkeypatch.setattr(afield, "example", later)
    assert bool(breaking_changes(before, describe_api([]))) == breaks
