"""Recognising prompts for a model that is not the agent: a simulated user, a critic or a summariser."""

import re
from typing import Literal

from turnspan._base.lazy_patterns import lazy

SideRole = Literal["user", "critic", "summariser"]

_OPENING = 300  # a prompt states its role first
_PERSON = r"(?:user|customer|shopper|client|human|caller|patient)(?![\w']|[ -](?:support|service|care))"
_ROLES = {
    "user": lazy(
        rf"\b(?:simulat\w++|pretend\w*+|play\w*+|role-?play\w*+)(?: \w++){{0,4}}? {_PERSON}"
        rf"|\b(?:you are|act(?:ing)? as) (?:an?|the) {_PERSON} "
        r"(?:who|interacting|talking|chatting|contacting)"
        r"|\buser simulator\b|(?:模拟|扮演)(?:一[个位名])?(?:用户|顾客)",
        re.IGNORECASE,
    ),
    "critic": lazy(
        r"\b(?:critic|critique|reviewer|judge|grader|evaluator|verifier|validator)s?\b"
        r"|\b(?:you|to|with) (?:review|evaluat|grad|verif|assess|judg)\w*+ (?:the|an?|each|whether|if)\b"
        r"|评审|评估员",
        re.IGNORECASE,
    ),
    "summariser": lazy(
        r"\b(?:summari[sz]|condens|compress)\w*+|\bsummary of\b"
        r"|\b(?:conversation|chat) titles?\b|\btitle for\b"
        r"|总结|摘要",
        re.IGNORECASE,
    ),
}


def side_role(prompt: str) -> SideRole | None:
    """The role that the prompt's opening names first, if it is a simulated user, critic or summariser."""
    found = {role: match for role, words in _ROLES.items() if (match := words().search(prompt, 0, _OPENING))}
    roles: list[SideRole] = [role for role in ("user", "critic", "summariser") if role in found]
    return min(roles, key=lambda role: found[role].start(), default=None)
