"""AutoGen's group chats, which have no span. `agent_spans` reads its agents and tools."""

from typing import Any

from turnspan._base.patching import when_imported
from turnspan._wrap.declared import AgentFacts, FrameworkPatches, Role, current_agent, patch_agent


def _describe(team: Any, *_: object) -> AgentFacts:
    return AgentFacts(team.name, role=Role.GROUP)


def install(patches: FrameworkPatches) -> None:
    """Make each run of a team the parent of its members' runs."""

    def patch_teams(_: object, teams: Any) -> None:
        patch_agent(patches, teams.BaseGroupChat, "run_stream", _describe)

    def patch_runtime(_: object, core: Any) -> None:
        original = core.SingleThreadedAgentRuntime.start

        # The spans for the team's first messages would each begin a trace, if its run were not there yet.
        @patches.replacing(core.SingleThreadedAgentRuntime, "start")
        def start(self: Any) -> Any:
            with patches.fitting():
                if (team := current_agent()) is not None:
                    team.started()
            return original(self)

    when_imported(patches, "autogen_agentchat.teams", patch_teams)
    when_imported(patches, "autogen_core", patch_runtime)
