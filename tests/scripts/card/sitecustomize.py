"""With this folder on its path, every Python has the card, as it would have a real one."""

import card  # noqa: F401
