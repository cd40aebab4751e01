"""Guarding the actions that a reply asks for, before the program can run them with no wrapper."""

from collections.abc import Generator
from itertools import chain
from typing import Any

from turnspan._base.errors import Blocked
from turnspan._base.faults import contained
from turnspan._checks import permissions
from turnspan._checks.guard import Guard
from turnspan._checks.permissions import Permissions
from turnspan._checks.policy import ToolPolicy
from turnspan._checks.specs import wrapped_tools
from turnspan._checks.tool_names import tool_key, without_namespace
from turnspan._read import grammar
from turnspan._runs import budgets, scope
from turnspan._runs.enforcing import code_tools
from turnspan._runs.enforcing.enforcement import Check, Proposal, admit, enforce, require_allowed
from turnspan._runs.enforcing.reachable_tools import wrapper_for
from turnspan._runs.run import Run
from turnspan._turns import notes
from turnspan._turns.actions import Action
from turnspan._turns.inputs import Refusal
from turnspan._turns.turn import Turn


class ReplyGuard:
    """Stands between one reply of the model and the loop that would run its actions."""

    def __init__(self, run: Run, guards: list[Guard]) -> None:
        self._run, self.guards = run, guards
        self._principal = scope.live().principal

    @classmethod
    def of(cls, run: Run) -> "ReplyGuard | None":
        """The one for a request that is being sent here. None if nothing has a say in the run's tools."""
        guards = list(dict.fromkeys(guard for guard, _ in run.principal.guards if guard._guards_tools()))
        return cls(run, guards) if guards or run.settings.policy is not None else None

    def refusal_of(self, turn: Turn, choices: list[list[Action]]) -> Blocked | None:
        """Why the program must not get a reply, if so. `choices` has the actions of each of its choices."""
        if not self.guards:
            with contained("applying the policy"):
                self._declared(turn, choices)
            return None
        try:
            enforce(self._check(turn, choices))
        except Blocked as refusal:
            self._run.note(turn, notes.ToolRefused(Refusal.of(refusal), withholds_reply=True))
            return refusal
        return None

    def _declared(self, turn: Turn, choices: list[list[Action]]) -> list[list["_Asked"]]:
        """The calls of each choice, with the permissions that the policy asks of their tools."""
        run, policy = self._run, self._run.settings.policy
        asked = [[_Asked(run, turn, action, choice) for action in choice] for choice in choices]
        for call in chain.from_iterable(asked):
            said = ToolPolicy() if policy is None else policy.of_tool(*call.aliases)
            if said.requires is not None or said.writes:
                granted = permissions.granted(self._principal.with_grant(run.policy_grant).grants)
                call.permissions = Permissions.of(said.requires, granted)
                run.note(turn, notes.PolicyApplied(call.action, call.permissions, said.writes))
        return asked

    def _check(self, turn: Turn, choices: list[list[Action]]) -> Check:
        """Raise `Blocked` unless the guards let every action run that no wrapper will stop."""
        run = self._run
        unwrapped = [list(filter(self._needs_check, choice)) for choice in self._declared(turn, choices)]
        admitted: list[Action] = []
        # A callback may call a model, which is no step of this run.
        with scope.Activation(scope.Scope(run.principal.for_answer_check()), run.writer.span.context):
            for choice in unwrapped:
                rivals = list(admitted)
                for call in choice:
                    if (yield from self._admit(call, rivals)):
                        admitted.append(call.action)

    def _admit(self, call: "_Asked", rivals: list[Action]) -> Generator[Any, Any, bool]:
        """Check one call. The loop takes one choice, so a call shares its slot with a rival in another.

        Returns whether it took a slot of its own.
        """
        action, guards = call.action, self.guards
        for tool in sorted(call.code.tools) if call.code else ():
            require_allowed([guard for guard in guards if not guard._allows(["code"])], call.turn, tool)
        if call.code and call.code.is_unreadable:
            budgets.note_unenforced(self._run.principal.guards, ["allow"], "the model's code is not Python")
        namesakes = [rival for rival in rivals if rival.name == action.name]
        same = [rival for rival in namesakes if rival.input == action.input]
        if namesakes:
            rivals.remove((same or namesakes)[0])
        call.approved_by += guards if same else ()
        yield from admit(call, guards, _arguments(action), guards if namesakes else (), call.before())
        if call.turn is not None and not call.turn.closed:
            budgets.admitted_by[action] = tuple(guards)
        return not namesakes

    def _needs_check(self, call: "_Asked") -> bool:
        """Whether any of the call's tools may run with no wrapper. Leaves the others out of code."""
        if call.code is None and (agent := self._run.declared) and call.name in agent.guarded_tools:
            return agent.ended
        if call.code is not None:
            specs = {n: wrapper_for(self._run, n) for n in call.code.names if n in wrapped_tools}
            wrapped = {name for name, spec in specs.items() if spec and not spec.dispatcher}
            if (agent := self._run.declared) and not agent.ended:
                wrapped.update(name for name in call.code.names if name in agent.guarded_tools)
            call.code.tools.difference_update(wrapped)
            call.aliases -= wrapped
            return not wrapped or bool(call.code.tools) or self._is_ruled_by_name(call)
        # With no rule before this tool, the check costs less than the search.
        is_free = all(set(g._rules_in_use()).isdisjoint(g._rules_for(call.name)) for g in self.guards)
        is_free = is_free and not self._is_ruled_by_name(call)
        if is_free or (spec := wrapper_for(self._run, call.name)) is None:
            return True
        # A wrapper of another name may never learn the name that a rule knows its tool by.
        is_renamed = not spec.dispatcher and tool_key(spec.name) != tool_key(call.name)
        return is_renamed and self._is_ruled_by_name(call)

    def _is_ruled_by_name(self, call: "_Asked") -> bool:
        policy = self._run.settings.policy
        is_restricted = policy is not None and bool(policy.of_tool(*call.aliases).requires)
        return is_restricted or any(guard._is_risky(call.aliases) for guard in self.guards)


def _arguments(action: Action) -> dict[str, Any]:
    if type(action.input) is dict:
        return action.input
    return {} if action.input is None else {"input": action.input}


class _Asked(Proposal):
    """An action as the model asked for it, in one of the reply's choices."""

    def __init__(self, run: Run, turn: Turn, action: Action, choice: list[Action]) -> None:
        self.run, self.turn, self.action, self.name = run, turn, action, action.name
        self._choice = choice
        self.code = code_tools.read(run, turn, action.input) if code_tools.is_code(action) else None
        self.aliases = {self.name, without_namespace(self.name), *(self.code.names if self.code else ())}
        self.permissions, self.approved_by = action.permissions, []
        self.own_names = {self.name} if self.code is None and not grammar.is_finish(self.name) else None

    def before(self) -> list[Action]:
        """The actions that the loop would run first."""
        return self._choice[: self._choice.index(self.action)]

    def argument_problem(self) -> str | None:
        return None if self.turn is None else self.turn.argument_problem(self.action)

    def record_approval(self, approved: bool, by: object) -> None:
        self.run.note(self.turn, notes.Approval(approved, None if by is None else str(by)))
