"""Videos give a prediction for each frame."""

import csv
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import afield
from afield.data.images.read import UnreadableImageError
from afield.data.images.video import read_frames
from afield.exporters.agreement import drawn_images
from afield.inference.features import extract_features


def write_video(path, frames, codec="libx264", form="yuv420p", times=None, rotation=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = form, Fraction(1, 10)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else form)
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def fading(count):
    return [np.full((32, 48, 3), (200 - 3 * n, 50, 3 * n), np.uint8) for n in range(count)]


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "mkv", "avi", "ts"])
def test_frames_come_in_order_with_their_colours_and_times(tmp_path, suffix):
    frames = list(read_frames(write_video(tmp_path / f"a.{suffix}", fading(12))))
    assert [(each.number, each.seconds) for each in frames] == [(n, n / 10) for n in range(12)]
    assert np.abs(np.array([each.pixels for each in frames], int) - fading(12)).max() <= 8


def test_a_variable_frame_rate_keeps_its_times(tmp_path):
    path = write_video(tmp_path / "a.mp4", fading(4), times=[5, 6, 9, 30])
    assert [each.seconds for each in read_frames(path)] == [0, 0.1, 0.4, 2.5]


def test_a_phone_that_was_held_upright_gives_upright_frames(tmp_path):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:, :16] = 255
    [frame] = read_frames(write_video(tmp_path / "a.mp4", [stored], rotation=-90))
    assert (
        np.abs(frame.pixels.astype(int) - Image.fromarray(stored).rotate(-90, expand=1)).max() < 30
    )


def test_a_thermal_video_keeps_its_16_bits(tmp_path):
    values = np.arange(30000, 30000 + 32 * 48, dtype=np.uint16).reshape(32, 48)
    [frame] = read_frames(write_video(tmp_path / "a.mkv", [values], "ffv1", "gray16le"))
    assert np.array_equal(frame.pixels, values)


def test_a_file_that_names_another_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", fading(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(UnreadableImageError, match=r"Cannot read .*list\.mp4"):
        list(read_frames(tmp_path / "list.mp4"))


def test_a_video_that_is_cut_short_says_so(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 256, (40, 32, 48, 3), np.uint8))
    path = write_video(tmp_path / "a.mp4", frames, movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableImageError, match=r"a\.mp4"):
        list(read_frames(path))


def test_each_frame_is_predicted_as_its_image_is(cli, trained, shapes, tmp_path):
    paths = sorted(shapes.glob("grey/*/0.png"))
    images = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    video = write_video(tmp_path / "line.mkv", images, "ffv1", "bgr0")
    model = afield.load(trained)
    for frame, image in zip(model.predict(video), model.predict(paths), strict=True):
        assert frame.path == str(video) and frame.probabilities == image.probabilities

    (tmp_path / "empty.mp4").touch()
    given = paths[0], tmp_path / "empty.mp4", video
    result = cli("predict", trained.path, *given)
    rows = [(row["frame"], row["seconds"]) for row in csv.DictReader(result.out.splitlines())]
    assert rows == [("", ""), *((str(n), f"{n / 10:.6f}") for n in range(len(paths)))]
    assert "empty.mp4" in result.err

    pandas = pytest.importorskip("pandas")
    for number, inputs in enumerate((given, given[::-1])):
        output = tmp_path / f"{number}.parquet"
        assert cli("predict", trained.path, *inputs, "--output", output).code == 0
        assert list(map(int, pandas.read_parquet(output)["frame"].dropna())) == [0, 1, 2]


def test_a_video_without_pyav_names_the_extra(cli, trained, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", fading(1))
    monkeypatch.setitem(sys.modules, "av", None)
    result = cli("predict", trained.path, video)
    assert result.code == 2 and "extra 'video'" in result.err


def test_a_large_frame_gets_one_answer_from_predict_and_evaluate(trained):
    model, frame = afield.load(trained), drawn_images(1, 1080, 1920)[0]
    for source in (frame, Image.fromarray(frame)):
        (predicted,) = model.outputs([source])
        table = extract_features(model, [source], progress=False)
        np.testing.assert_array_equal(table.logits[0], predicted.logits)
