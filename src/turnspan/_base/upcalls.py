"""Work that a lower package needs from a higher one in a program that has not called `instrument`.

`turnspan/__init__.py` sets each function, and each loads its code only when it is called.
"""

from collections.abc import Callable
from typing import Any

# Starts a runtime that enforces guards and records nothing, and returns it.
hold_guards: Callable[[], Any]
# Prepares dill and cloudpickle for a decorated function. It is told whether that has a guard or permissions.
teach_picklers: Callable[[bool], None]
# Stores and sends a score at once, given the run's id and the score's name and value.
deliver_score: Callable[[str, str, bool | float], None]
