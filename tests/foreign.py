"""Other people's networks, built without cyca as an independent check. Generators have junyanz's and CUT's layout."""

from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional as F

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMS = {"instance": nn.InstanceNorm2d, "batch": nn.BatchNorm2d, "none": nn.Identity}


class Holder(nn.Module):
    def __init__(self, name, inner, join=lambda x, y: y):
        super().__init__()
        self.add_module(name, inner)
        self.join = join

    def forward(self, x):
        return self.join(x, next(self.children())(x))


class Resample(nn.Module):
    def __init__(self, channels, up):
        super().__init__()
        taps = torch.tensor([1.0, 3, 3, 1] if up else [1.0, 2, 1])
        self.register_buffer("filt", (torch.outer(taps, taps) / 16).repeat(channels, 1, 1, 1))
        self.up = up

    def forward(self, x):
        if not self.up:
            return F.conv2d(F.pad(x, [1] * 4, mode="reflect"), self.filt, stride=2, groups=len(self.filt))
        x = F.pad(x, [1] * 4, mode="replicate")
        return F.conv_transpose2d(x, self.filt, stride=2, padding=2, groups=len(self.filt))[..., 1:-1, 1:-1]


def resnet(blocks=2, width=8, channels=(3, 3), norm="instance", dropout=False, blur_down=False, blur_up=False, seed=0):
    torch.manual_seed(seed)
    bias, Norm = norm == "instance", NORMS[norm]
    layers = [nn.ReflectionPad2d(3), nn.Conv2d(channels[0], width, 7, bias=bias), Norm(width), nn.ReLU()]
    for n in width, 2 * width:
        layers += [nn.Conv2d(n, 2 * n, 3, 1 if blur_down else 2, 1, bias=bias), Norm(2 * n), nn.ReLU()]
        layers += [Resample(2 * n, up=False)] * blur_down
    for _ in range(blocks):
        n = 4 * width
        first, second = ([nn.ReflectionPad2d(1), nn.Conv2d(n, n, 3, bias=bias), Norm(n)] for _ in range(2))
        layers.append(
            Holder("conv_block", nn.Sequential(*first, nn.ReLU(), *[nn.Dropout()] * dropout, *second), torch.add)
        )
    for n in 2 * width, width:
        if blur_up:
            layers += [Resample(2 * n, up=True), nn.Conv2d(2 * n, n, 3, 1, 1, bias=bias)]
        else:
            layers += [nn.ConvTranspose2d(2 * n, n, 3, 2, 1, 1, bias=bias)]
        layers += [Norm(n), nn.ReLU()]
    layers += [nn.ReflectionPad2d(3), nn.Conv2d(width, channels[1], 7), nn.Tanh()]
    return used(Holder("model", nn.Sequential(*layers)))


def unet(levels=7, width=4, channels=(3, 3), norm="batch", seed=0):
    torch.manual_seed(seed)
    bias, Norm = norm == "instance", NORMS[norm]
    widths = [width * min(2**level, 8) for level in range(levels)]
    child = None
    for outer, inner in reversed(list(zip(widths, widths[1:], strict=False))):  # noqa: RUF007
        down = [nn.LeakyReLU(0.2), nn.Conv2d(outer, inner, 4, 2, 1, bias=bias)]
        middle = [Norm(inner), child] if child else []
        up = [nn.ReLU(), nn.ConvTranspose2d(inner * (2 if child else 1), outer, 4, 2, 1, bias=bias), Norm(outer)]
        child = Holder("model", nn.Sequential(*down, *middle, *up), lambda x, y: torch.cat([x, y], 1))
    first, last = nn.Conv2d(channels[0], width, 4, 2, 1, bias=bias), nn.ConvTranspose2d(2 * width, channels[1], 4, 2, 1)
    return used(Holder("model", Holder("model", nn.Sequential(first, child, nn.ReLU(), last, nn.Tanh()))))


def as_lenet(state):
    """The weights of our lenet, under CyCADA's names."""
    ours = sorted({name.split(".")[0] for name in state}, key=int)
    names = dict(zip(ours, ("conv_params.0", "conv_params.3", "fc_params", "classifier.2"), strict=True))
    return {f"{names[name.split('.')[0]]}.{name.split('.')[1]}": tensor for name, tensor in state.items()}


def used(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.1, 0.4)
            module.running_mean.normal_(std=0.1)
            module.weight.data.normal_(1, 0.2)
            module.bias.data.normal_(std=0.1)
    return network.eval()


@torch.no_grad()
def run(network, pixels, multiple=4):
    """HWC uint8 or uint16 through a network, padded by reflection as the research scripts pad."""
    pixels = np.atleast_3d(pixels)
    height, width, _ = pixels.shape
    half = np.iinfo(pixels.dtype).max / 2
    pads = [(0, max(-side % multiple, 8 - side)) for side in (height, width)]
    x = torch.from_numpy(np.pad(pixels, [*pads, (0, 0)], "reflect") / half - 1).float().permute(2, 0, 1)[None]
    y = network(x.contiguous())[0, :, :height, :width].permute(1, 2, 0)
    return ((y + 1) * half).round().numpy().astype(pixels.dtype)


def _remember_statistics(network, x):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    network.train()(x)
    network.eval()


def _solved(features, labels, ridge=0.01):
    """The weights of a last layer that gives these labels."""
    features, wanted = features.double(), 8 * F.one_hot(labels).double() - 4
    return torch.linalg.solve(features.T @ features + ridge * torch.eye(features.shape[1]), features.T @ wanted).T


@torch.no_grad()
def classifier(x, labels, pretrained_on=None):
    """A random ResNet-18 with a head that fits the batch, saved as m.pth."""
    torch.manual_seed(0)
    network = torchvision.models.resnet18()
    network.fc = nn.Identity()
    _remember_statistics(network, x if pretrained_on is None else pretrained_on)
    weight = _solved(network(x), labels)
    network.fc = nn.Linear(512, len(weight))
    network.fc.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
    torch.save(network.state_dict(), "m.pth")
    return network


@torch.no_grad()
def segmenter(name, folder, normalisation=IMAGENET):
    """A random torchvision segmenter with a last layer that fits a folder of `scenes`, saved as m.pth."""
    torch.manual_seed(0)
    network = torchvision.models.get_model(name, num_classes=3, weights_backbone=None, aux_loss=True)
    images, masks = (
        torch.tensor(np.stack([Image.open(path) for path in sorted(Path(folder, part).iterdir())]))
        for part in ("images", "masks")
    )
    x = torchvision.transforms.Normalize(*normalisation)(images.permute(0, 3, 1, 2) / 255)
    for key, weight in network.named_parameters():
        weight *= 0.1 if key.endswith("bn3.weight") else 1  # or so deep a random network amplifies rounding errors
    _remember_statistics(network, x)
    features = F.interpolate(
        nn.Sequential(*list(network.classifier)[:4])(network.backbone(x)["out"]), masks.shape[1:], mode="bilinear"
    )
    pixels = torch.multinomial((masks < 3).flatten() / masks.flatten().bincount()[masks.flatten().long()], 3000, True)
    weight = _solved(features.permute(0, 2, 3, 1).flatten(0, 2)[pixels], masks.flatten()[pixels].long(), 100)
    network.classifier[4].load_state_dict({"weight": weight[..., None, None], "bias": torch.zeros(3)})
    torch.save(network.state_dict(), "m.pth")
    return network
