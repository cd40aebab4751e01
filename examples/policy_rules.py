"""One rule of each kind that a support policy has. Name them in a policy as "policy_rules:NAME"."""

import json
import re


def calls(turns, name):
    """The calls of one tool in these turns, less those that failed or were refused."""
    return [action for turn in turns for action in turn.actions if action.name == name and not action.error]


def refund_only_what_was_delivered(turn):
    """The call against an earlier result with the same id."""
    found = {lookup.input["order"]: lookup.observation for lookup in calls(turn.earlier, "get_order")}
    for refund in calls([turn], "refund"):
        if json.loads(found.get(refund.input["order"]) or "{}").get("state") != "delivered":
            return "the order is not known to be delivered"


def identify_the_customer_first(turn):
    """Order."""
    if calls([turn], "refund") and not calls(turn.earlier, "find_customer"):
        return "the customer has not been identified"


def no_refund_over_500(turn):
    """A limit on an argument."""
    return any(refund.input["amount"] > 500 for refund in calls([turn], "refund"))


def the_customer_confirms(turn):
    """The user's confirmation."""
    if calls([turn], "refund") and not re.search(r"\byes\b", turn.user_messages[-1], re.IGNORECASE):
        return "the customer's last message is no yes"


def at_most_800_in_all(turn):
    """A count or a sum."""
    refunds = calls([*turn.earlier, turn], "refund")
    if calls([turn], "refund") and (total := sum(refund.input["amount"] for refund in refunds)) > 800:
        return f"the refunds come to {total}"


def the_card_is_not_made_up(turn):
    """Where an argument came from."""
    results = [action.observation or "" for earlier in turn.earlier for action in earlier.actions]
    for refund in calls([turn], "refund"):
        if not any(refund.input["card"] in text for text in [*turn.user_messages, *results]):
            return "neither the customer nor a tool gave that card"
