"""M-ADA's auto-encoder, for images in 0..1."""

import math

from torch import Tensor, nn

from cyca.io.pixels import like
from cyca.models.small import Size

DENSE_VALUES = 3 * 64 * 64


class AutoEncoder(nn.Module):
    """The paper's dense one for small images. For photos a convolutional one, with a code for each 8x8 pixels."""

    def __init__(self, channels: int, size: Size) -> None:
        super().__init__()
        values = channels * math.prod(size)
        self.dense = values <= DENSE_VALUES
        self.code = 20 if self.dense else 8
        if self.dense:
            self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(values, 400), nn.ReLU(), nn.Linear(400, self.code))
            self.decoder = nn.Sequential(
                nn.Linear(self.code, 400), nn.ReLU(), nn.Linear(400, values), nn.Unflatten(1, (channels, *size))
            )
        else:
            self.encoder = nn.Sequential(
                nn.Conv2d(channels, 32, 8, 4, 2),
                nn.ReLU(),
                nn.Conv2d(32, 64, 4, 2, 1),
                nn.ReLU(),
                nn.Conv2d(64, self.code, 1),
            )
            self.decoder = nn.Sequential(
                nn.Conv2d(self.code, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 64 * channels, 3, 1, 1), nn.PixelShuffle(8)
            )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction and the code."""
        code = self.encoder(x)
        return like(self.decoder(code).float().sigmoid(), x), code.float()
