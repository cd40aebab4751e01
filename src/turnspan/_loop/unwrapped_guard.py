"""Applying a policy to the actions that a reply asks for, before the program can run them unwrapped."""

from typing import Any

from turnspan import _grammar as grammar
from turnspan._checks import permissions
from turnspan._checks.guard import Guard, PolicyGuard
from turnspan._checks.permissions import Permissions
from turnspan._errors import Blocked
from turnspan._faults import contained
from turnspan._loop import budgets, scope
from turnspan._loop.enforcement import Check, Proposal, admit, enforce
from turnspan._loop.machine import notes
from turnspan._loop.machine.actions import Action
from turnspan._loop.machine.turn import Turn
from turnspan._loop.principal import Principal
from turnspan._loop.run import Run
from turnspan._loop.specs import wrapped_tools


class ReplyGuard:
    """Stands between one reply of the model and the loop that would run its actions."""

    def __init__(self, run: Run, guards: list[Guard]) -> None:
        self._run, self.guards = run, guards
        self._principal = scope.live().principal

    @classmethod
    def of(cls, run: Run) -> "ReplyGuard | None":
        """The one for a request that is being sent here. None if nothing has a say in the run's tools."""
        held = dict.fromkeys(guard for guard, _ in run.principal.guards)
        guards: list[Guard] = [g for g in held if isinstance(g, PolicyGuard) and g._guards_tools()]
        return cls(run, guards) if guards or run.settings.policy is not None else None

    def refusal_of(self, turn: Turn, *, was_shown: bool) -> Blocked | None:
        """Why the program must not get the turn's reply, if so. It may have been shown a part already."""
        if not self.guards:
            with contained("applying the policy"):
                declare(self._run, turn, self._principal)
            return None
        try:
            enforce(self._check(turn))
        except Blocked as refusal:
            if was_shown:
                why = "the program read an action from a stream that could not be held back"
                budgets.note_unenforced(self._run.principal.guards, [refusal.rule], why)
            return refusal
        return None

    def _check(self, turn: Turn) -> Check:
        run = self._run
        declare(run, turn, self._principal)
        # A callback may call a model, which is no step of this run.
        with scope.Activation(scope.Scope(run.principal.for_answer_check()), run.writer.span.context):
            yield from admit_actions(run, turn, self.guards)


def declare(run: Run, turn: Turn, principal: Principal) -> None:
    """Give each action the permissions that the policy asks of its tool."""
    if (policy := run.settings.policy) is None:
        return
    for action in turn.pending():
        said = policy.of_tool(*_tools_of(action))
        if said.requires is not None or said.writes:
            granted = permissions.granted(principal.with_grant(run.policy_grant).grants)
            run.note(turn, notes.PolicyApplied(action, Permissions.of(said.requires, granted), said.writes))


def admit_actions(run: Run, turn: Turn, guards: list[Guard]) -> Check:
    """Raise `Blocked` unless the guards let every action run that no wrapper will stop."""
    if wrapped_tools.dispatchers:  # it can answer a refusal with text, as this cannot
        guards = [guard for guard in guards if guard.on_block == "raise"]
    for action in turn.pending() if guards else ():
        if action.name not in wrapped_tools:
            try:
                yield from admit(_Asked(run, turn, action), guards, _arguments(action))
            except Blocked as refusal:
                run.note(turn, notes.ToolRefused(refusal, withholds_reply=True))
                raise
            run.note(turn, notes.ActionAdmitted(action, tuple(guards)))


def _is_code(action: Action) -> bool:
    return action.name == "code" and not action.native and type(action.input) is str


def _tools_of(action: Action) -> set[str]:
    """The action's name. Code may also call tools, by the names that show in it."""
    return {action.name, *grammar.called_names(action.input)} if _is_code(action) else {action.name}


def _arguments(action: Action) -> dict[str, Any]:
    if type(action.input) is dict:
        return action.input
    return {} if action.input is None else {"input": action.input}


class _Asked(Proposal):
    """An action as the model asked for it."""

    def __init__(self, run: Run, turn: Turn, action: Action) -> None:
        self.run, self.turn, self.action, self.name = run, turn, action, action.name
        self.aliases, self.permissions, self.approved_by = _tools_of(action), action.permissions, []
        # Code in a reply may be only an answer, and `allow` cannot tell its tools from other functions.
        self.own_names = None if _is_code(action) else {action.name}

    def argument_problem(self) -> str | None:
        return None if self.turn is None else self.turn.argument_problem(self.action)

    def record_approval(self, approved: bool, by: object) -> None:
        self.run.note(self.turn, notes.Approval(approved, None if by is None else str(by)))
