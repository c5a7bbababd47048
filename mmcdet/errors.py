"""The one exception that commands show without a traceback."""


class UserError(Exception):
    """A fault in the user's input. The message names the file, the cause and the fix."""
