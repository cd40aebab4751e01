"""One file for each agent framework, which declares what the framework knows through `_wrap/declared.py`."""
