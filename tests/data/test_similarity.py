import io

import numpy as np
import pytest
from PIL import Image

from afield.data.checks.screening import Screener
from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.data.similarity.fingerprints import find_copies, fingerprint
from afield.data.similarity.groups import independent_groups
from afield.data.similarity.seen import SeenImages


def photo(seed, side=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (10, 10, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def noisy(image, seed, spread=3):
    noise = np.random.default_rng(seed).normal(0, spread, (*image.size[::-1], 1))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def jpeg(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def fingerprints(images):
    return np.array([fingerprint(image) for image in images])


def photos(start, stop):
    return fingerprints(map(photo, range(start, stop)))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image,
        lambda image: jpeg(image, 50),
        lambda image: image.resize((60, 45)),
        lambda image: image.resize((300, 300)),
        lambda image: image.convert("L"),
    ],
)
def test_a_copy_is_found_and_no_other_image(change):
    queries = fingerprints(change(photo(seed)) for seed in range(20, 60))
    assert find_copies(queries, photos(0, 40)).tolist() == [[i, i + 20] for i in range(20)]


def test_a_set_that_was_altered_as_a_whole_is_recognised():
    record = SeenImages().add("training", photos(0, 32)).add("validation", photos(32, 40))
    brighter = fingerprints(photo(seed).point(lambda x: x + 18) for seed in range(10, 60))
    assert len(find_copies(brighter, photos(0, 40))) < 20
    found = record.find(brighter).images
    training, validation = (set(np.flatnonzero(found[x])) for x in ("training", "validation"))
    assert training <= set(range(22)) and validation <= set(range(22, 30))
    assert len(training | validation) >= 28
    shots = fingerprints(noisy(photo(seed % 4), seed, 12) for seed in range(80))
    assert not SeenImages().add("training", shots[:40]).find(shots[40:]).mask().any()


def test_mirrored_and_turned_copies_are_near_duplicates():
    images = [photo(seed) for seed in range(20)]
    images += [jpeg(images[way].transpose(way), 85) for way in Image.Transpose]
    data = open_data((images, ["a"] * 10 + ["b"] * 10 + ["a"] * 7), settings := DataSettings())
    pairs = Screener(data).screen(settings, data.domains, False).near_duplicates(data.domains)
    found = sorted(sorted(int(data.key(index)) for index in pair) for pair in pairs.tolist())
    assert found == sorted([way, 20 + number] for number, way in enumerate(Image.Transpose))


def test_the_fingerprint_never_changes():
    rows, columns = np.mgrid[:48, :48]
    image = Image.fromarray(((rows * columns + 7 * rows) % 251).astype(np.uint8))
    stored = "fa4ae533cccf27479f437f579b611d5ddf1955f3347f9d864993f7d467cb3afc"
    assert fingerprint(image).tobytes().hex() == stored


def test_a_fingerprint_does_not_follow_the_pixels():
    """The best linear guess at a picture from its bits is no better than the average picture."""
    images = [photo(seed, 24) for seed in range(1500)]
    bits = np.unpackbits(fingerprints(images), axis=1) - 0.5
    pixels = np.array([np.ravel(image.convert("L")) for image in images], float)
    pixels -= pixels.mean(axis=0)
    guess = bits[1200:] @ np.linalg.lstsq(bits[:1200], pixels[:1200], rcond=None)[0]
    assert abs(np.corrcoef(guess.ravel(), pixels[1200:].ravel())[0, 1]) < 0.05


def test_under_a_fixed_camera_only_the_same_image_is_a_copy():
    shots = fingerprints(noisy(photo(0), seed) for seed in range(120))
    assert find_copies(shots[50:], shots[:60]).tolist() == [[i, i + 50] for i in range(10)]
    assert len(set(independent_groups(shots))) == 120


def test_blank_images_match_only_themselves():
    blank = fingerprints(Image.new("RGB", (20, 20), (level, 0, 0)) for level in range(100, 104))
    assert find_copies(blank, blank[:1]).tolist() == [[0, 0]]


def test_frames_copies_and_named_groups_are_linked():
    frames = [noisy(photo(clip), 20 * clip + frame) for clip in range(4) for frame in range(20)]
    images = [*frames, photo(7), jpeg(photo(7), 60), photo(8), photo(9)]
    named = np.array([0] * 81 + [5, 5, 0])
    found = independent_groups(fingerprints(images), named, np.arange(84) // 40 % 2)
    assert found.tolist() == [*np.repeat(range(4), 20), 4, 4, 4, 5]


def test_the_record_knows_images_and_groups_by_role_after_storing():
    seen = SeenImages().add("training", photos(0, 10), ["MRN-4471902"] * 10)
    arrays = seen.add("adapting", photos(10, 12)).to_arrays()
    assert b"4471902" not in b"".join(array.tobytes() for array in arrays.values())
    queries = fingerprints([jpeg(photo(3), 70), photo(11), photo(30), photo(31), photo(32)])
    found = SeenImages.from_arrays(arrays).find(queries, ["", "x9", "MRN-4471902", "x9", ""])
    assert found.images["training"].tolist() == [1, 0, 0, 0, 0]
    assert found.groups["training"].tolist() == [0, 0, 1, 0, 0]
    assert found.mask(["adapting"]).tolist() == [0, 1, 0, 1, 0]
    assert found.describe()[0] == (
        "1 of the 5 images is the same as images that were used to train the model."
    )


@pytest.mark.parametrize("form", ["{}", "p{:03}", "patient_{}"])
def test_numbered_patients_count_only_at_the_same_site(form):
    names = [form.format(number) for number in range(10)]
    seen = SeenImages().add("training", photos(0, 10), names)
    assert seen.find(photos(10, 20), names, lambda role, rows: True).mask().all()
    assert not seen.find(photos(10, 20), names, lambda role, rows: False).mask().any()
    assert seen.find(photos(9, 19), names, lambda role, rows: False).mask().all()


def test_many_other_names_raise_no_alarm():
    seen = SeenImages().add("training", photos(0, 1), [f"a{n}x9999999" for n in range(1000)])
    others = [f"b{n}x9999999" for n in range(100_000)]
    assert not seen.find(np.zeros((100_000, 32), np.uint8), others).mask().any()
