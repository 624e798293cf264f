"""hal's own errors. Shape, dtype and index mistakes raise what NumPy raises instead."""


class Error(Exception):
    """The base of every error that is particular to hal."""


class DeviceNotFoundError(Error, LookupError):
    """No usable device has the given name."""


class DeviceMismatchError(Error, ValueError):
    """The operands of one operation live on different devices."""


class DeviceLostError(Error):
    """The device failed, or can't be used in this process."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed, even after the pool gave back its cached blocks."""


class PluginError(Error):
    """A plugin is broken, is written for another API version, or lacks its driver."""

    def __init__(self, message: str, hardware_present: bool = False) -> None:
        """With `hardware_present`, a default choice that passes over the plugin says why."""
        super().__init__(message)
        self.hardware_present = hardware_present


class CompileError(Error):
    """A kernel is malformed, or the device's compiler rejected it."""


class LaunchError(Error, ValueError):
    """A launch exceeds the limits of the device or of the kernel."""


class RecordsError(Error):
    """A file of tuning records is damaged, is of another version, or can't be read or written."""


class TraceError(Error, TypeError):
    """A function under `hal.jit`, or code that builds a graph, asked for a value that only a run has."""
