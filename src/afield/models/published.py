"""Weights that their authors publish as single files."""

from dataclasses import dataclass
from pathlib import Path

from afield.data.transfer import fetch_file
from afield.errors import AfieldError
from afield.home import cache_folder


@dataclass(frozen=True)
class PublishedFile:
    """A weights file at a URL. `sha256` is the hash prefix in its name; T2T's have none."""

    url: str
    sha256: str | None = None

    def fetch(self) -> Path:
        """The verified file in the cache, downloaded if it is not there."""
        target = cache_folder() / "weights" / self.url.rpartition("/")[2]
        try:
            return fetch_file(self.url, target, sha256=self.sha256)
        except AfieldError as error:
            raise AfieldError(
                f"Could not download the pretrained weights. {error} Get {self.url} by other "
                "means and pass it as --weights FILE."
            ) from error


_T2T = "https://github.com/yitu-opensource/T2T-ViT/releases/download/main"
_IBN = "https://github.com/XingangPan/IBN-Net/releases/download/v1.0"

PUBLISHED = {
    "t2t_vit_t_14": PublishedFile(f"{_T2T}/81.7_T2T_ViTt_14.pth.tar"),
    "t2t_vit_14": PublishedFile(f"{_T2T}/81.5_T2T_ViT_14.pth.tar"),
    "resnet18_ibn_b": PublishedFile(f"{_IBN}/resnet18_ibn_b-bc2f3c11.pth", "bc2f3c11"),
    "resnet50_ibn_b": PublishedFile(f"{_IBN}/resnet50_ibn_b-9ca61e85.pth", "9ca61e85"),
    "alexnet": PublishedFile(
        "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth", "7be5be79"
    ),
    "deit_small_patch16_224.fb_in1k": PublishedFile(
        "https://dl.fbaipublicfiles.com/deit/deit_small_patch16_224-cd65a155.pth", "cd65a155"
    ),
}
