"""What an integration uses to declare the agents and tools that its framework knows of.

`patch_agent` and `patch_tool` wrap a public method. `DeclaredAgent` and `DeclaredTool` are for hooks that
only watch. tests/instrument/test_new_framework.py uses all four.
"""

from turnspan._runs.declared import AgentFacts, Role
from turnspan._runs.run import Outcome
from turnspan._runs.tool_call import Failed
from turnspan._wrap.declared.agents import DeclaredAgent, current_agent, patch_agent
from turnspan._wrap.declared.patches import FrameworkPatches
from turnspan._wrap.declared.tools import DeclaredTool, ToolFacts, current_tool_failed, patch_tool

__all__ = [
    "AgentFacts",
    "DeclaredAgent",
    "DeclaredTool",
    "Failed",
    "FrameworkPatches",
    "Outcome",
    "Role",
    "ToolFacts",
    "current_agent",
    "current_tool_failed",
    "patch_agent",
    "patch_tool",
]
