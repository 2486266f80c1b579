import hashlib
import shutil
from collections import Counter

import pytest
from data.making import grid, make_tree, screened, split_of, write
from hypothesis import given
from hypothesis import strategies as st

from afield.data.splits import official
from afield.data.splits.split import domainbed_order
from afield.errors import AfieldError


def sizes(split):
    return {part: [len(keys) for keys in domains.values()] for part, domains in split.items()}


def classes_in(keys):
    return Counter(key.split("/")[-2] for key in keys)


@pytest.mark.parametrize(
    ("trial", "environment", "size", "first_six"),
    [
        (0, 0, 2048, [548, 677, 1997, 977, 1553, 1123]),
        (0, 3, 3929, [2743, 2083, 2744, 3449, 1159, 1137]),
        (1, 2, 1670, [1114, 1350, 1111, 1182, 826, 923]),
        (2, 1, 2344, [655, 1275, 780, 1832, 1409, 1910]),
    ],
)
def test_the_shuffle_is_domainbeds(trial, environment, size, first_six):
    assert domainbed_order(size, trial, environment)[:6].tolist() == first_six


def test_domainbeds_split_follows_image_folder_order(tmp_path):
    # Capitals sort first, a folder's files come before its subfolders', and 10 precedes 9.
    order = ["TV/B.png", "TV/a.png", "TV/z.png", "TV/old/a.png", "Table/10.png", "Table/9.png"]
    order += [f"ant/{number}.png" for number in range(8)]
    make_tree(tmp_path, [f"{domain}/{path}" for domain in ("Z", "a") for path in order])
    out = [sorted(domainbed_order(14, 3, environment)[:2]) for environment in (0, 1)]
    unreadable = min(set(range(14)) - set(out[0]))
    write(tmp_path / "Z" / order[unreadable], b"")
    split = split_of(tmp_path, ["a"], seed=3, split="domainbed")
    assert split["validation"]["Z"] == [f"Z/{order[i]}" for i in out[0]]
    assert split["reserved"]["a"] == [f"a/{order[i]}" for i in out[1]]
    assert (len(split["train"]["Z"]), len(split["test"]["a"])) == (11, 12)


def test_validation_is_stratified(tmp_path):
    counts = {"common": 50, "middling": 15, "rare": 5, "single": 1}
    make_tree(tmp_path, [path for name, n in counts.items() for path in grid("a", [name], n)])
    first, second = (split_of(tmp_path, seed=seed)["validation"]["a"] for seed in (0, 1))
    assert classes_in(first) == classes_in(second) == {"common": 10, "middling": 3, "rare": 1}
    assert first != second
    capped = split_of(tmp_path, max_validation=5)
    assert classes_in(capped["validation"]["a"]) == {"common": 4, "middling": 1}
    assert len(capped["train"]["a"]) == 66
    assert split_of(tmp_path, validation=0)["validation"]["a"] == []


def test_one_more_image_moves_few_others(tmp_path):
    before = split_of(make_tree(tmp_path, grid("a", "xy", 30)))["validation"]["a"]
    after = split_of(make_tree(tmp_path, ["a/x/0.png"]))["validation"]["a"]
    assert len(set(before) - set(after)) <= 1


def manifest(root, rows, header="path,label,domain,group"):
    return write(root / "m.csv", "\n".join([header, *(",".join(map(str, row)) for row in rows)]))


@pytest.mark.parametrize(("patients", "expected"), [(20, 8), (5, 8), (2, 20), (1, 0)])
def test_groups_come_as_close_to_the_share_as_they_can(tmp_path, patients, expected):
    paths = grid("a", "xy", 20)
    rows = [(path, path[2], "a", index % patients) for index, path in enumerate(paths)]
    validation = split_of(manifest(make_tree(tmp_path, paths), rows))["validation"]["a"]
    assert len(validation) == expected


def test_given_parts_are_honoured(tmp_path):
    parts = [
        "a/train",
        "a/val",
        "a/test",
        "b/train",
        "b/test",
        "c/train",
        "c/test",
        "d/train",
        "d/val",
    ]
    make_tree(tmp_path, grid(parts, "xy", 5))
    for kind in ("stratified", "official"):
        split = split_of(tmp_path, ["c", "d"], split=kind)
        assert sizes(split) == {
            "train": [10, 8],
            "validation": [10, 2],
            "test": [10, 20],
            "reserved": [10, 0],
        }
        assert split["validation"]["a"] == grid(["a/val"], "xy", 5)
        assert split["test"]["c"] == grid(["c/test"], "xy", 5)


def test_a_source_is_never_trained_on_its_test_images(tmp_path):
    make_tree(tmp_path, grid(["a/train", "b/test"], "xy", 2))
    with pytest.raises(AfieldError, match="gives domain 'b' no training images"):
        split_of(tmp_path)


def test_groups_follow_another_sources_given_split(tmp_path):
    paths = grid("ab", "x", 10)
    given_parts = ["val"] * 3 + ["train"] * 7 + [""] * 10
    rows = [(path, "x", path[0], i % 10, given_parts[i]) for i, path in enumerate(paths)]
    split = split_of(manifest(make_tree(tmp_path, paths), rows, "path,label,domain,group,split"))
    assert split["validation"] == {"a": paths[:3], "b": paths[10:13]}


def test_a_class_that_only_the_held_out_domain_has_is_reported(tmp_path, caplog):
    split = split_of(make_tree(tmp_path, grid("a", "xy", 5) + grid("b", "xz", 5)), ["b"])
    assert len(split["test"]["b"]) == 10
    assert "No source has 'z', so 5 of the 10 images in held-out 'b' count as wrong" in caplog.text


def test_vlcs_is_split_70_to_30(tmp_path):
    make_tree(tmp_path, grid(["LabelMe", "SUN09"], ["bird", "car"], 50))
    expected = {"train": [63], "validation": [7], "test": [30], "reserved": [70]}
    assert sizes(split_of(tmp_path, ["SUN09"], split="official")) == expected


@pytest.fixture
def pacs(tmp_path):
    """Part of PACS, with lists that also name images which it lacks."""
    make_tree(tmp_path / "pacs", grid(["photo", "sketch"], ["dog", "house"], 4))
    paths = grid(["photo"], ["dog", "house"], 6)
    for word, in_list in (("train", lambda p: "01" not in p), ("crossval", lambda p: "01" in p)):
        lines = [f"{path} 1\r\n" for path in paths if in_list(path)]
        write(tmp_path / "lists" / f"photo_{word}_kfold.txt", "".join(lines))
    return tmp_path / "pacs"


def test_pacs_lists_from_a_folder(pacs):
    split = split_of(pacs, ["sketch"], split="official", lists=str(pacs.parent / "lists"))
    assert split["validation"]["photo"] == ["photo/dog/01.png", "photo/house/01.png"]
    assert (len(split["train"]["photo"]), len(split["test"]["sketch"])) == (6, 8)
    with pytest.raises(AfieldError, match=r"There is no .*sketch_train_kfold\.txt"):
        split_of(pacs, split="official", lists=str(pacs.parent / "lists"))


def test_pacs_lists_are_downloaded_and_checked(pacs, server, monkeypatch):
    monkeypatch.setattr(official, "PACS_LISTS_URL", server.url + "/")
    with pytest.raises(AfieldError, match=r"official lists are needed.*404.*data\.lists"):
        split_of(pacs, ["sketch"], split="official")
    server.files = {f"/{path.name}": path.read_bytes() for path in pacs.parent.glob("lists/*")}
    with pytest.raises(AfieldError, match="checksum"):
        split_of(pacs, ["sketch"], split="official")
    for name, content in server.files.items():
        stem = name[1:].removesuffix("_kfold.txt")
        monkeypatch.setitem(official.PACS_LIST_HASHES, stem, hashlib.sha256(content).hexdigest())
    assert sizes(split_of(pacs, ["sketch"], split="official"))["validation"] == [2]


def test_a_renamed_pacs_is_refused(pacs):
    for path in list(pacs.glob("photo/*/*")):
        path.rename(path.with_stem(f"new{path.stem}"))
    with pytest.raises(AfieldError, match="lists lack 8 images of 'photo'"):
        split_of(pacs, ["sketch"], split="official", lists=str(pacs.parent / "lists"))


def test_the_real_pacs_lists(shared):
    lists = shared / "data" / "pacs-splits"
    for stem, expected in official.PACS_LIST_HASHES.items():
        assert hashlib.sha256((lists / f"{stem}_kfold.txt").read_bytes()).hexdigest() == expected
    split = split_of(shared / "data" / "pacs-mini", ["photo"], split="official", lists=str(lists))
    for part, word in (("train", "train"), ("validation", "crossval")):
        for domain, keys in split[part].items():
            assert keys and set(keys) <= set(
                (lists / f"{domain}_{word}_kfold.txt").read_text().split()
            )
    assert sizes(split)["test"] == [210]
    assert sum(sizes(split)["train"] + sizes(split)["validation"]) == 3 * 210


CONTENTS = 30


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Files `<content>-<copy>.png`: those of one content are duplicates."""
    root = make_tree(tmp_path_factory.mktemp("pool"), [f"{n}-0.png" for n in range(CONTENTS)])
    for number in range(CONTENTS):
        shutil.copy(root / f"{number}-0.png", root / f"{number}-1.png")
    return root


def images(domains, labels, copy):
    """Rows of path, label, domain and group."""
    paths = st.integers(0, CONTENTS - 1).map(lambda number: f"{number}-{copy}.png")
    groups = st.sampled_from(["", "", "", "", *"pqrstu"])
    row = st.tuples(paths, st.sampled_from(labels), st.sampled_from(domains), groups)
    return st.lists(row, min_size=1, max_size=CONTENTS, unique_by=lambda row: row[0])


SOURCES = st.tuples(images("ab", "xy", 0), images("bd", "xyz", 1)).map(lambda two: two[0] + two[1])
KINDS = st.sampled_from(["stratified", "official", "domainbed"])


@given(SOURCES, KINDS, st.floats(0, 0.95), st.integers(0, 99), st.randoms(use_true_random=False))
def test_splits_are_disjoint_complete_and_stable(pool, rows, kind, share, seed, random):
    options = {"seed": seed, "split": kind, "validation": share}
    split = split_of(manifest(pool, rows), **options)
    for domain, train in split["train"].items():
        everything = train + split["validation"][domain]
        assert sorted(everything) == sorted(row[0] for row in rows if row[2] == domain)
        assert train
    assert split_of(manifest(pool, random.sample(rows, len(rows))), **options) == split
    if kind != "domainbed":
        training = {key for keys in split["train"].values() for key in keys}
        sides = {}
        for path, _, _, group in rows:
            for tie in filter(None, (path.partition("-")[0], group)):
                assert sides.setdefault(tie, path in training) == (path in training)
        assert {row[1:3] for row in rows if row[0] in training} == {row[1:3] for row in rows}


@given(
    SOURCES, KINDS, st.lists(images("c", ["X", "y", "Z", "_z", "new"], 1), min_size=2, max_size=2)
)
def test_the_sources_are_blind_to_the_held_out_domain(pool, rows, kind, held_out_versions):
    seen = []
    for held_out in held_out_versions:
        path = manifest(pool, rows + held_out)
        split, screening = split_of(path, ["c"], split=kind), screened(path)
        assert sorted(split["test"]["c"] + split["reserved"]["c"]) == sorted(r[0] for r in held_out)
        sources = list(split["train"])
        catalogue = screening.catalogue
        classes = catalogue.classes_of(sources)
        labels = catalogue.labels_for(classes)[catalogue.indices_of(sources)].tolist()
        fingerprints = [screening.fingerprints[domain] for domain in sources]
        seen.append((split["train"], split["validation"], classes, labels, fingerprints))
    assert seen[0] == seen[1]
