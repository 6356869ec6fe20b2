"""The exceptions that Cupola raises, from Python and from the C++ core alike."""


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
