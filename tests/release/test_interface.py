"""A release's interface may grow, but nothing in it may go, move or change its default."""

import shlex

import pytest
from release.interface import (
    breaking_changes,
    describe_api,
    describe_commands,
    key_paths,
    public_instances,
)

import afield


def test_commands_keep_their_arguments_and_flags(release, cli):
    now = describe_commands(lambda *arguments: cli(*arguments).out)
    assert breaking_changes(release["interface"]["commands"], now) == []


def test_public_names_keep_their_signatures_and_attributes(release):
    now = describe_api(public_instances("run"))
    assert breaking_changes(release["interface"]["api"], now) == []


def test_methods_keep_their_settings_and_defaults(release, cli):
    for method, expected in release["interface"]["method_settings"].items():
        now = cli("list", method, "--json").json["settings"]
        assert {key: now[key]["default"] for key in expected} == expected, method


def test_json_outputs_keep_their_keys(release, cli):
    for command, keys in release["interface"]["json_keys"].items():
        now = key_paths(cli(*shlex.split(command), "--json").json)
        assert set(keys) - now == set(), command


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
