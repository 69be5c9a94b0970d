"""The error for bad input, which the command line prints as one line."""


class InputError(ValueError):
    """Something that the user gave cannot be used: an option, a file, a model or a cache.

    The message names keywords of the Python functions. A keyword of several words stands as it is
    (``max_length``); one of a single word stands in backticks or before ``=`` (``chat=False``).
    The command line rewrites those that are flags of the running command.
    """
