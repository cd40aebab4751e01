"""Reading which tools the provider ran, and saying which of the guards' rules they escaped."""

from turnspan._model.records import Reply
from turnspan._runs import budgets
from turnspan._runs.run import Run
from turnspan._turns.actions import Action
from turnspan._turns.provider_calls import calls_in


def read(run: Run, reply: Reply | None, at: int) -> list[Action]:
    """The tools that the provider ran for a reply, even one that then failed or was left."""
    calls = [] if reply is None else calls_in(reply.message, at)
    for call in calls:
        # The guards have seen a call that the provider first asked leave for.
        for held in run.principal.guards if call.name and not call.approved else ():
            why = "the provider runs some of the tools itself, before a guard can see the call"
            budgets.note_unenforced([held], held.guard._rules_for(call.name), why)
    return calls
