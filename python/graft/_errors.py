class Error(RuntimeError):
    """Any failure of the engine. The message names the cause and, if there is one, the way out."""

    __module__ = "graft"


class InputError(Error, ValueError):
    """A failure that the caller can mend: a wrong option, or a missing or malformed file."""

    __module__ = "graft"


class GraftWarning(UserWarning):
    """Something that may make the result other than the caller expects."""

    __module__ = "graft"
