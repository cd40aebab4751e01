"""AutoGen's group chats, which have no span. `agent_spans` reads its agents and tools."""

from typing import Any

from turnspan._base.patching import when_imported
from turnspan._wrap.declared import AgentFacts, FrameworkPatches, Role, patch_agent


def install(patches: FrameworkPatches) -> None:
    """Make each run of a team the parent of its members' runs."""

    def patch_teams(_: object, teams: Any) -> None:
        patch_agent(
            patches, teams.BaseGroupChat, "run_stream", lambda team, *_: AgentFacts(team.name, role=Role.GROUP)
        )

    when_imported(patches, "autogen_agentchat.teams", patch_teams)
