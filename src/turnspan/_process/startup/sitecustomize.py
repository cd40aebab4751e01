"""Starts tracing in a Python program that has this folder on its PYTHONPATH.

Any interpreter may run this file, so its syntax is valid in all of them, Python 2 included.
"""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the one that this file hides
except ImportError as error:
    if __name__ not in str(error):
        raise
finally:
    sys.modules.setdefault(__name__, _this)
    if sys.hexversion >= 0x030B0000:
        try:
            from turnspan._process.child import start_program
        except ImportError:
            pass
        else:
            start_program()
