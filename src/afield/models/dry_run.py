"""Finding a network's output shape with a dummy forward pass."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from afield.config.sizes import ImageSize, width_height
from afield.errors import AfieldError, first_line
from afield.runtime.memory import is_out_of_memory


def dry_run(
    network: nn.Module, function: Callable[[Tensor], Tensor], image_size: ImageSize
) -> Tensor:
    """The output of `function` for one blank image, with `network` in evaluation mode."""
    width, height = width_height(image_size)
    was_training = network.training
    device = next(network.parameters(), torch.empty(0)).device
    try:
        network.eval()
        with torch.no_grad():
            return function(torch.zeros(1, 3, height, width, device=device))
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise AfieldError(
            f"The backbone cannot take RGB images of {width} × {height} pixels: "
            f"{first_line(error)}. Choose another --image-size."
        ) from error
    finally:
        network.train(was_training)
