"""`afield.restyle`: what stylized tokens look like, through a decoder that is kept with the run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from afield.config.sizes import area, scaled, width_height
from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.read import UnreadableImageError
from afield.data.loading.threads import chunks
from afield.errors import AfieldError
from afield.files import PathLike
from afield.inference.backends.torch import Classifier, load
from afield.inference.extract import to_input
from afield.inference.image_set import source_images
from afield.inference.locate import find_model_file
from afield.inference.model_file import checksum
from afield.interpret.decoder import PICTURE_SIDE, Decoder, fit_decoder, load_decoder, save_decoder
from afield.interpret.inputs import InputImages
from afield.interpret.overlay import sheet
from afield.interpret.tokens import TokenReader, Variant
from afield.progress import Progress
from afield.seeds import stream
from afield.storage.run_folder import RunFolder
from afield.training.augmentation.pipeline import augment, draw
from afield.training.augmentation.settings import AugmentSettings

log = logging.getLogger(__name__)

# Strong colour changes, so that the decoder must read colour from the tokens.
_VARIED = AugmentSettings(min_area=0.4, flip=0.5, hue=0.5)
_MOST_RANDOM_BLOCKS = 4
_NAMES = {"all": "all", "random": "random half", "high": "top half"}


@dataclass(frozen=True)
class Restyled:
    """An image, the one whose style it took, and the PNG. A path is None for one in memory."""

    path: str | None
    partner: str | None
    picture: str


def restyle(
    run: PathLike,
    images: Any,
    out: PathLike,
    *,
    partner: Any = None,
    fit_images: int = 200,
    refit: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Restyled]:
    """Write a sheet for each image: decoded plainly, and after stylization in many ways.

    Args:
        partner: The image whose style is taken; by default the next one, or for a single image
            one of the run's sources.
        fit_images: How many images the decoder is fitted on: the run's sources, if still there.
        refit: Fit the decoder again, though the run has one.
        overwrite: Replace pictures that were edited.
        options: Those of `afield.load`.
    """
    if fit_images < 1:
        raise AfieldError(f"--fit-images must be at least 1, not {fit_images}.")
    model, shown = load(run, **options), Progress(progress)
    reader = TokenReader(model.module)
    model.require_whole_images("restyle")
    folder = RunFolder(find_model_file(run).parent)
    inputs = InputImages(images, Path(out).expanduser(), model.preprocessing, overwrite)
    inputs.require_free(["restyled"], partner)
    subjects = iter(inputs)
    first, second = next(subjects), next(subjects, None)
    if partner is None and second is None:
        partner = next(iter(source_images(folder.path, 1, stream("decoder"))), None)
        if partner is None:
            raise AfieldError("One image has no partner. Give a second, or --partner FILE.")
    fixed = None
    if partner is not None:
        name = str(partner) if isinstance(partner, str | Path) else None
        fixed = replace(first, image=inputs.read(partner), path=name)

    fitted_to = checksum({}, model.module.backbone.state_dict())
    if refit or (decoder := load_decoder(folder.decoder, fitted_to)) is None:
        if not (sources := source_images(folder.path, fit_images, stream("decoder"))):
            log.warning(
                "The run's data cannot be found, so the decoder is fitted on the given images. "
                "If they are few, give more with --refit."
            )
        decoder = _fit(model, reader, sources or inputs.sources, fit_images, shown)
        try:
            save_decoder(folder.decoder, decoder, fitted_to)
        except AfieldError as error:
            log.warning("%s The decoder is not kept.", error)

    def with_input(image: Image.Image) -> tuple[Image.Image, torch.Tensor]:
        pixels = np.asarray(resize(image, reader.spec.image_size))
        return image, to_input([pixels], reader.spec, model.device)

    done = []
    ring = chain([first], [second] if second else [], subjects, [first])
    with shown.task("Restyling", len(inputs.sources)) as advance:
        for item, following in pairwise(ring):
            other = fixed or following
            page = style_sheet(reader, decoder, with_input(item.image), with_input(other.image))
            done.append(Restyled(item.path, other.path, str(item.save("restyled", page))))
            advance(1)
    return done


def _fit(
    model: Classifier, reader: TokenReader, sources: list[Any], count: int, progress: Progress
) -> Decoder:
    how = replace(model.preprocessing, size=reader.spec.image_size)

    def batches() -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
        with progress.task("Fitting the decoder", count) as advance:
            for batch in chunks(_variations(how, sources, count), 4):
                images = torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2) / 255
                yield reader.plain(to_input(batch, reader.spec, model.device)), images
                advance(len(batch))

    if not (decoder := fit_decoder(batches())).maps:
        raise AfieldError("None of the run's source images can be read to fit the decoder on.")
    return decoder


def _variations(how: Preprocessing, sources: list[Any], count: int) -> Iterator[np.ndarray]:
    rng = stream("decoder", "augment")
    for place in np.resize(rng.permutation(len(sources)), count):
        with suppress(UnreadableImageError):
            pixels = torch.tensor(replace(how, size=scaled(how.size, 2))(sources[place]))
            aspect = np.array([pixels.shape[1] / len(pixels)])
            (view,) = augment(pixels[None], aspect, draw(rng, 1), how.size, _VARIED)
            yield (255 * view).round().byte().permute(1, 2, 0).numpy()


def style_sheet(
    reader: TokenReader,
    decode: Decoder,
    image: tuple[Image.Image, Tensor],
    partner: tuple[Image.Image, Tensor],
) -> Image.Image:
    """Draw the sheet. `image` and `partner` are each a picture and its model input."""
    rng, shape = stream("restyle"), reader.spec.image_size
    width, height = (round(x * PICTURE_SIDE / area(shape) ** 0.5) for x in width_height(shape))
    size = width, height
    counts = range(1, min(reader.depth, _MOST_RANDOM_BLOCKS) + 1) if reader.depth > 1 else ()
    drawn = [tuple(sorted(rng.permutation(reader.depth)[:count].tolist())) for count in counts]
    single = [(block,) for block in range(reader.depth)]

    def decoded(tokens: Tensor, block: int) -> Image.Image:
        return _picture(decode(tokens[None], block, shape)[0], size)

    def row(block_sets: Sequence[tuple[int, ...]], select: str) -> list[tuple[str, Image.Image]]:
        variants = [Variant(blocks, select) for blocks in block_sets]
        tokens, marks = reader.stylized(image[1], partner[1], variants, rng)
        return [
            (
                f"{'+'.join(str(block + 1) for block in variant.blocks)}: {_NAMES[select]}",
                _marked(decoded(own, variant.blocks[-1]), [] if select == "all" else grids),
            )
            for variant, own, grids in zip(variants, tokens, marks, strict=True)
        ]

    head = [("image", image[0].resize(size)), ("partner", partner[0].resize(size))]
    plain = [
        (f"{block + 1}: plain", decoded(tokens[0], block))
        for block, tokens in enumerate(reader.plain(image[1]))
    ]
    rows = [row(sets, select) for sets in (single, drawn) if sets for select in reader.selections]
    return sheet([head, plain, *rows])


def _picture(pixels: Tensor, size: tuple[int, int]) -> Image.Image:
    array = (255 * pixels.clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(array).resize(size, Image.Resampling.BICUBIC)


def _marked(picture: Image.Image, grids: Sequence[np.ndarray]) -> Image.Image:
    """A dot on each token that was stylized, the stronger the more blocks chose it."""
    draw = ImageDraw.Draw(picture, "RGBA")
    for grid in grids:
        step = picture.height / len(grid)
        for row, column in np.argwhere(grid):
            centre = (column + 0.5) * step, (row + 0.5) * step
            draw.circle(centre, min(1.2, step / 9), fill=(255, 0, 200, 90 + 140 // len(grids)))
    return picture
