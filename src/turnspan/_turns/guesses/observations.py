"""Reading what a loop wrote after a reply: an observation, a complaint, or a person's next question."""

import re

from turnspan._model.records import Message, text_of
from turnspan._read import grammar
from turnspan._read.failures.results import opens_with_error_label
from turnspan._turns.actions import Action, result_text
from turnspan._turns.history import Delta, reply_group
from turnspan._turns.prompts import SYSTEM_ROLES

_REPLY_START = 48
_COMPLAINT = re.compile(
    r"invalid (?:json|format|response|output)|not (?:a )?valid json"
    r"|(?:could not|couldn't|failed to) (?:be )?pars"
    r"|format error|no (?:tool|function) calls? (?:was |were )?(?:detected|found)"
    r"|(?:required|correct|expected) format|格式(?:错误|不正确)"
    r"|validation ?(?:errors?(?::| for| found)|failed|feedback)|fix the errors? and try again",
    re.IGNORECASE,
)
_REMINDER = re.compile(r"final_answer|Final Answer|\bAction\b|\bFinish\[|(?i:\b(?:valid|no) action\b)")
_PERSON_SPEAKING = re.compile(
    r"\s*(?:thanks?|please|now|ok(?:ay)?|great|nice|can|could|would|what|why|how|and|but|also|i|that|"
    r"make|add|explain|rewrite|write|show|谢谢|请)\b|.*[?？]\s*\Z",
    re.IGNORECASE | re.DOTALL,
)
_ASKS_FOR_THE_REST = re.compile(
    r"\A\W*(?:please\W+)?(?:continue|go on|keep going|carry on|resume)\b|继续"
    r"|\bcut off\b|\btruncated\b|\bwhere you (?:left off|stopped)\b|\b(?:token|length|output) limit\b",
    re.IGNORECASE,
)
_FAILURE = re.compile(r"^(?:Observation: ?)?(?:[\w.]{0,60}(?:Error|Exception)\b|Traceback \()", re.MULTILINE)


def _without_later_exchange(reply: str, messages: list[Message]) -> list[Message]:
    """Leave out an exchange that the loop made up and put after the observation, such as a new plan."""
    start, end = reply_group(messages)
    earlier_start, earlier_end = reply_group(messages[:start])
    said = reply.strip()
    if not (said and earlier_end) or any(said[:_REPLY_START] in text_of(m) for m in messages[start:end]):
        return messages
    return (
        messages[:start] if any(said in text_of(m) for m in messages[earlier_start:earlier_end]) else messages
    )


def text_observations(delta: Delta, reply: str, *, acted: bool) -> tuple[list[str], bool]:
    """What the loop told the model after `reply`, and whether a label, tag or role marked it."""
    if delta.added is not None:
        grown = grammar.read_growth(delta.added, reply)
        marked = grown is not None and grammar.has_labels(delta.added.replace(reply.strip(), "", 1))
        return ([] if grown is None else [grown]), marked
    messages = _without_later_exchange(reply, delta.new) if len(delta.new) > 2 else delta.new
    start, end = reply_group(messages)
    if delta.shape == "rewritten" and not end:
        return _in_rebuilt_prompt(messages, reply)
    marked_texts, bare, from_system = [], [], []
    for message in messages[end:]:
        results = [result_text(part) for part in message["parts"] if part["type"] == "tool_call_response"]
        for text in results or [text_of(message)]:
            found, labelled = grammar.read_observations(text)
            if labelled or results:
                marked_texts += found
            elif message["role"] not in SYSTEM_ROLES:
                bare += found
            elif acted and end:
                from_system += found
    if marked_texts:
        return marked_texts, True
    # The loop may have written the observation into, or beside, its copy of the reply.
    if end - start > 1 and not bare:
        return grammar.read_observations(text_of(messages[end - 1]))
    echo = "\n".join(map(text_of, messages[start:end]))
    if len(echo) > len(reply) and (grown := grammar.read_growth(echo, reply)) is not None:
        marked = grammar.has_labels(echo.replace(reply.strip(), "", 1))
        if marked or not bare:
            return [grown], marked
    return (bare or from_system)[:1], False


def _in_rebuilt_prompt(messages: list[Message], reply: str) -> tuple[list[str], bool]:
    text = text_of(messages[-1]) if messages else ""
    echo = text.rfind(reply.strip()) if reply.strip() else -1
    if echo >= 0:
        grown = grammar.read_growth(text[echo:], reply)
        return ([], False) if grown is None else ([grown], True)
    found, labelled = grammar.read_observations(text)
    return (found, True) if labelled else ([], False)


def is_complaint(text: str) -> bool:
    """Whether the loop is telling the model that it could not read the reply."""
    return (
        grammar.read_observations(text)[1]
        or opens_with_error_label(text)
        or _COMPLAINT.search(text, 0, 300) is not None
    )


def faults_the_form(text: str) -> bool:
    """Whether the message after a marked or structured answer says that it does not fit."""
    return _COMPLAINT.search(text, 0, 300) is not None and not is_person_speaking(text)


def complains_of_form(text: str) -> bool:
    """Whether the message opens by saying that the reply was not written as it must be."""
    return (
        _COMPLAINT.search(text, 0, 80) is not None
        and not grammar.read_observations(text)[1]
        and not reports_failure(text)
    )


def is_sent_back(action: Action) -> bool:
    """Whether the loop answered a call by saying that its arguments do not fit."""
    return action.bad_arguments is not None or faults_the_form(action.observation or "")


def sends_back(text: str) -> bool:
    """Whether the message after prose is the loop asking for its own format."""
    return is_complaint(text) or (_REMINDER.search(text) is not None and not text.rstrip().endswith("?"))


def asks_for_the_rest(text: str) -> bool:
    """Whether the message after a reply that was cut off asks the model to go on with it."""
    return _ASKS_FOR_THE_REST.search(text, 0, 300) is not None


def moves_on(delta: Delta, found: list[str], *, marked: bool) -> bool:
    """Whether the request after prose takes it as the answer: it has a follow-up, or another subject."""
    if found:
        return not (marked or sends_back(found[0]))
    return delta.shape == "rewritten" and not any(m["role"] == "assistant" for m in delta.new)


def is_person_speaking(text: str) -> bool:
    """Whether the text is a follow-up to an answer that held code, and not the output of running it."""
    return len(text) < 2000 and _PERSON_SPEAKING.match(text) is not None


def share(actions: list[Action], found: list[str]) -> None:
    """Give each action of a text reply its observation, or the first of them all there are."""
    for action, text in zip(
        actions, found if len(found) in (0, len(actions)) else ["\n".join(found)], strict=False
    ):
        action.on_shown(text)


def ends_itself(actions: list[Action]) -> bool:
    """Whether the action is code that gives the run's answer unless it raises."""
    code = actions[0].input if actions and actions[0].name == "code" else None
    return type(code) is str and grammar.always_answers(code)


def reports_failure(text: str) -> bool:
    """Whether the output of some code holds an exception."""
    return _FAILURE.search(text) is not None


def starts_anew(actions: list[Action], text: str, *, runs_code: bool) -> bool:
    """Whether the message after a reply that may have been an answer shows that it was one."""
    if not actions:
        return not sends_back(text)
    if ends_itself(actions):
        return not reports_failure(text)
    return not runs_code and is_person_speaking(text)
