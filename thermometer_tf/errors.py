"""The one error that binaries print as a single line."""


class UserError(ValueError):
    """Bad input. The message names the cause and, where there is one, the fix."""
