"""A model that is on the CPU while its inputs are on a GPU, which may not have room for both."""

import torch
from torch import nn

from cupola.capture.export import try_model
from cupola.capture.inputs import Arguments
from cupola.errors import InputError


def is_offloaded(state: list[torch.Tensor], arguments: Arguments) -> bool:
    return bool(state) and arguments.device.type == "cuda" and all(x.is_cpu for x in state)


def arguments_on_host(model: nn.Module, arguments: Arguments) -> Arguments:
    """The call to capture it on. Refuses where that would not be the model's call on the GPU."""
    try:
        try_model(model, arguments)
    except InputError:
        cause = "autocast is on there" if torch.is_autocast_enabled("cuda") else None
    else:
        cause = "it moves tensors between the two itself"
    if cause:
        raise InputError(
            f"the inputs are on {arguments.device} but the model is on cpu, and {cause}: "
            "move one to the other with .to()"
        )
    return arguments.on_host()
