"""High-bit images share one range where their level tells the classes apart."""

import io

import numpy as np
import pytest
import tifffile
from data.making import dicom, encoded, write
from sklearn.metrics import roc_auc_score

import afield
from afield.data.images import read
from afield.data.images.levels import choose_intensity, tells_classes_apart
from afield.data.images.read import read_image
from afield.data.open import open_data
from afield.data.settings import DataSettings

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def nothing_reported(monkeypatch):
    monkeypatch.setattr(read, "_reported_levels", {})


def scene(low, high):
    return RNG.uniform(low, high, (24, 32))


def spot(value, side=6):
    values = RNG.normal(3000, 20, (64, 64))
    values[:side, :side] = value
    return values


def png(values):
    return encoded(values.astype(np.uint16))


def float_tiff(values):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values.astype(np.float32))
    return buffer.getvalue()


def scan(values, **elements):
    return dicom(values.astype(np.uint16), **elements)


def self_windowed(values):
    return scan(values, WindowCenter=round(values.min()) + 200, WindowWidth=400)


def tree(root, domains, count=10):
    """`domains` maps a name to a function from a class's number to a file's content."""
    for domain, make in domains.items():
        for label, index in np.ndindex(2, count):
            write(root / domain / "ab"[label] / f"{index}.tif", make(label))
    return root


def chosen(root):
    catalogue = open_data(root, DataSettings())
    return choose_intensity(catalogue, np.arange(len(catalogue)), "auto")


def brightest(content, intensity):
    return np.sort(np.asarray(read_image(content, intensity=intensity)), None)[-3:].mean()


def thermal(label, gain=1):
    return png(gain * (scene(30700, 31100) + 3700 * label))


def fluorescence(label, gain=1):
    return png(gain * scene(100, (600, 3800)[label]))


KINDS = {
    "thermal": thermal,
    "fever in degrees": lambda label: float_tiff(scene(22, 36.5 + 2 * label)),
    "depth": lambda label: png(scene(500, 900) + 600 * label),
    "fluorescence": fluorescence,
    "hot spot": lambda label: png(spot(3500 + 900 * label)),
    "hot pixel": lambda label: png(spot(3500 + 900 * label, side=1)),
    "CT": lambda label: scan(scene(1000, 1060) + 50 * label, RescaleIntercept=-1024, Modality="CT"),
    "a window for each scan": lambda label: self_windowed(scene(200, 600) + 500 * label),
    "MONOCHROME1": lambda label: scan(
        4095 - scene(200, 600) - 500 * label, PhotometricInterpretation="MONOCHROME1"
    ),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_the_level_is_kept_where_it_is_the_class(tmp_path, caplog, make):
    intensity = chosen(tree(tmp_path, {"site": make}))
    assert intensity.startswith("measured ")
    assert brightest(make(1), "auto") == pytest.approx(brightest(make(0), "auto"), abs=3)
    assert brightest(make(1), intensity) > brightest(make(0), intensity) + 25
    assert not caplog.records


def test_images_are_scaled_alone_where_the_level_is_only_exposure(tmp_path):
    domains = {
        "12 bits": lambda _: png(scene(0, RNG.uniform(2000, 4095))),
        "16 bits": lambda _: png(scene(0, RNG.uniform(30000, 65535))),
        "8 bits": lambda label: encoded(scene(0, 100 + 100 * label).astype(np.uint8)),
    }
    assert chosen(tree(tmp_path, domains, 20)) == "auto"


@pytest.mark.parametrize(
    "domains",
    [
        {"12 bits": fluorescence, "16 bits": lambda label: fluorescence(label, 16)},
        {"counts": thermal, "degrees": lambda label: float_tiff(scene(34, 38) + 37 * label)},
    ],
)
def test_sources_of_other_bit_depths_or_units_look_alike(tmp_path, caplog, domains):
    intensity = chosen(tree(tmp_path, domains))
    for label in (0, 1):
        first, second = (brightest(make(label), intensity) for make in domains.values())
        assert first == pytest.approx(second, abs=4) and (first > 128) == label
    assert not caplog.records


@pytest.mark.parametrize(("trained", "met"), [(1, 1 / 16), (1 / 16, 1), (1, 1 / 4)])
def test_a_new_bit_depth_is_converted_with_one_warning(tmp_path, caplog, trained, met):
    intensity = chosen(tree(tmp_path, {"site": lambda label: thermal(label, trained)}))
    for label in (0, 1):
        usual = brightest(thermal(label, trained), intensity)
        assert brightest(thermal(label, met), intensity) == pytest.approx(usual, abs=5)
    [record] = caplog.records
    assert "data.intensity=LOW:HIGH" in record.message


def test_16_bits_are_divided_by_16_where_a_smaller_step_would_fit_too():
    dim = png(scene(100, 1100) * 16)
    assert brightest(dim, "measured 100:3100:1100") == pytest.approx(85, abs=2)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (png(scene(40000, 41000)), "turns white"),
        (float_tiff(scene(20, 60)), "turns black"),
        (encoded(np.zeros((8, 8), np.uint8)), "has 8 bits"),
        (read_image(thermal(1)), "scaled alone"),
    ],
    ids=["hotter", "other unit", "8 bits", "read before"],
)
def test_no_image_loses_its_level_in_silence(caplog, source, words):
    read_image(source, intensity="measured 30700:34800:31100")
    assert words in caplog.text


def test_the_rank_test_follows_the_auroc_and_seldom_fires_by_chance():
    rng, labels, domains = np.random.default_rng(1), np.arange(200) % 2, np.zeros(200)
    for shift in np.linspace(0, 2, 30):
        values = rng.normal(size=200) + shift * labels
        expected = roc_auc_score(labels, values) >= 0.75
        assert tells_classes_apart(values, labels, domains) == expected
    few = labels[:16], domains[:16]
    assert sum(tells_classes_apart(rng.normal(size=16), *few) for _ in range(500)) <= 15
    mostly_ones = (rng.random(200) < np.where(labels, 0.9, 0.1)).astype(int)
    assert not tells_classes_apart(labels + rng.normal(size=200) / 99, mostly_ones, labels)


def test_a_model_stores_the_range_of_its_training_images_alone(tmp_path):
    data = tree(tmp_path / "data", {"old": thermal, "new": lambda label: thermal(label, 1.02)})
    options = {"backbone": "vit_micro", "image_size": 16, "steps": 0, "progress": False}
    run = afield.train(data, "new", tmp_path / "run", **options)
    model = afield.load(run.path)
    low, high, _ = map(float, model.preprocessing.intensity.split()[1].split(":"))
    assert (low, high) == pytest.approx((30700, 34800), abs=10)
    assert [each.label for each in model.predict([thermal(0), thermal(1)])] == ["a", "b"]


def test_the_pictures_of_check_keep_the_level(tmp_path):
    data = tree(tmp_path / "data", {"site": thermal})
    for name, rule in (("auto", "auto"), ("alone", "stretch")):
        afield.check(data, sheet=tmp_path / f"{name}.png", set={"data.intensity": rule})
    shared, alone = (np.asarray(read_image(tmp_path / f"{x}.png")) for x in ("auto", "alone"))
    assert np.mean(abs(shared - 128.0) < 60) < 0.05 < np.mean(abs(alone - 128.0) < 60)
