"""Shared weights, training mode, and ops that stay in PyTorch."""

import torch
from torch import nn

from traps.registry import call, case


def trained_batch_norm(channels):
    """A BatchNorm far from the identity, so that mishandling it shows."""
    norm = nn.BatchNorm2d(channels)
    with torch.no_grad():
        norm.weight.uniform_(0.5, 2.0)
        norm.bias.normal_()
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.2, 4.0)
    return norm


@case
def tied_weights():
    """The embedding and the output head are one parameter under two names."""
    net = nn.Sequential(nn.Embedding(19, 8), nn.Tanh(), nn.Linear(8, 19, bias=False))
    net[2].weight = net[0].weight
    return call(net, torch.randint(19, (2, 5)))


@case
def batch_norm_fold_shared_conv():
    """One conv feeds two norms, is reused and is returned raw, so folding in place is wrong."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3, padding=1, bias=False)
            self.first = trained_batch_norm(3)
            self.second = trained_batch_norm(3)

        def forward(self, x):
            raw = self.conv(x)
            again = self.first(self.conv(self.first(raw)))
            return raw, again, self.second(self.conv(x.relu()))

    return call(Net(), torch.randn(2, 3, 5, 5))


@case
def batch_norm_left_in_train_mode():
    """Eager uses batch statistics and updates the running ones."""
    net = nn.Sequential(nn.Conv2d(2, 3, 1), trained_batch_norm(3))
    return net.train(), (torch.randn(4, 2, 3, 3) * 3 + 5,), {}


@case(falls_back=True)
def fallback_between_compiled_parts():
    """An op that few engines have splits the graph, with a skip and an int64 value crossing it."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.before = nn.Linear(6, 8)
            self.after = nn.Linear(5, 8)

        def forward(self, x):
            hidden = self.before(x)
            strongest = hidden.argmax(-1, keepdim=True)
            spectrum = torch.fft.rfft(hidden).sqrt().abs()
            return self.after(spectrum) + hidden, hidden.gather(-1, strongest)

    return call(Net(), torch.randn(3, 6))


@case
def batch_norm_before_padding():
    """A norm ahead of a padded convolution cannot fold into it, nor one with a zero scale out."""
    first, last = trained_batch_norm(2), trained_batch_norm(3)
    nn.init.constant_(last.weight[:1], 0)
    net = nn.Sequential(first, nn.Conv2d(2, 3, 3, padding=1), last, nn.MaxPool2d(2))
    return call(net, torch.randn(2, 2, 4, 4))


@case
def batch_norm_without_running_statistics():
    """It uses the batch's statistics even in eval mode."""
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, track_running_stats=False))
    return call(net, torch.randn(4, 2, 3, 3) + 2)


@case
def weights_that_are_views_of_one_another():
    """One weight is the transpose of another, at the same address, and a third is a slice of it."""
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    net[1].weight = nn.Parameter(net[0].weight.detach().t())
    net[2].weight = nn.Parameter(net[0].weight.detach()[:2])
    return call(net, torch.randn(3, 4))


@case
def weight_computed_from_others():
    """A parametrisation makes the weight anew at each call."""
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))
    return call(layer, torch.randn(1, 2, 6))
