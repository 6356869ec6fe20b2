"""The exceptions that Cupola raises, from Python and from the C++ core alike."""

import functools


class Error(Exception):
    """The base of every error that Cupola raises."""


class InputError(Error, ValueError):
    """An argument, example or option is not what was expected."""


class UnsupportedError(Error):
    """The model does something that the engine cannot."""


class EngineFileError(Error):
    """An engine file cannot be read or written."""


class DeviceError(Error):
    """A device is missing, is of the wrong kind, or has failed."""


def raise_if_out_of_memory(error: BaseException) -> None:
    """If PyTorch's allocator raised `error`, raises a DeviceError that is of its class too."""
    if type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error):
        base: type = type(error)
        raise _also_a_device_error(base)(f"no memory is left for this: {error}") from error


@functools.cache
def _also_a_device_error(base: type) -> type[BaseException]:
    def reduce(error: BaseException) -> tuple[object, ...]:
        return DeviceError, error.args

    return type("DeviceError", (DeviceError, base), {"__module__": __name__, "__reduce__": reduce})
