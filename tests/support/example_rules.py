"""The rules in examples/policy_rules.py, and for each the model's calls that break it."""

import runpy
from pathlib import Path

from support.wire import call

EXAMPLES = Path(__file__).parents[2] / "examples" / "policy_rules.py"
RULES = runpy.run_path(str(EXAMPLES))
FIND, GET = call("find_customer"), call("get_order", order="7")


def refund(**changes):
    return call("refund", **{"order": "7", "amount": 500, "card": "visa-1", **changes})


BROKEN = {
    "refund_only_what_was_delivered": [FIND, GET, call("get_order", order="8"), refund(order="8")],
    "identify_the_customer_first": [GET, refund()],
    "no_refund_over_500": [FIND, GET, refund(amount=501)],
    "the_customer_confirms": [FIND, GET, refund()],
    "at_most_800_in_all": [FIND, GET, refund(), refund(amount=301)],
    "the_card_is_not_made_up": [FIND, GET, refund(card="visa-2")],
}
