"""What each outcome of a run or a turn means."""

MEANINGS = {
    "final": "The agent gave an answer, which may still be wrong.",
    "paused": "The agent waits for a person. This is not a failure.",
    "thought": "A remark, or one stage's reply, after which the loop went on.",
    "unfinished": "It stopped without an answer, or no end was recorded.",
    "outside any run": "The program called a tool that writes, and no run had asked for it.",
    "incomplete": "The provider refused, filtered or cut off the reply.",
    "unparsed": "The reply was neither an action nor an answer.",
    "error": "An exception ended it.",
    "cancelled": "The program cancelled it.",
    "blocked": "A guard refused to let it go on.",
    "uncertain": "Nothing that the loop did next confirmed how this turn was read.",
}
