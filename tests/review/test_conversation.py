"""Each message of a conversation is read once, in order, and the report holds the conversation whole."""

import re

import pytest
from browser import scenes
from review.reporting import JOURNAL, REPORT, report
from support.loops import SYSTEM, native_loop, offer, opening, text_loop
from support.model import Model, Say

import turnspan
from turnspan._offline.conversation import Conversation
from turnspan._offline.journal.reader import Journal


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def send(messages, reply="OK.", **options):
    client = Model(reply).client()
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options).choices[0].message


def transcript():
    conversation = Conversation()
    with Journal(JOURNAL) as journal:
        turns = [turn for run in journal.runs() for turn in conversation.read(run)]
    return [f"{said.label}: {said.text}" for turn in turns for said in turn]


def users(*texts):
    return [f"user message: {text}" for text in texts]


@pytest.fixture(params=["a run each", "one run", "a run each, full history", "one run, full history"])
def heard(request):
    """Plays a program as one conversation, and returns its transcript."""

    def play(program):
        with (
            scenes.recording(JOURNAL, full_history="full history" in request.param),
            turnspan.context(conversation_id="ticket"),
        ):
            (turnspan.agent(program) if "one run" in request.param else program)()
        return transcript()

    return play


def test_the_user_answers_what_a_tool_returned(heard):
    def program():
        messages = opening("How many bags?")
        client = Model(Say(None, [(None, "bags", {})]), "You have 2. How many to add?").client()
        native_loop(client, {"bags": lambda: "2"}, messages)
        send([*messages, user("2")], tools=offer("bags"))

    assert heard(program) == users("How many bags?", "2")


def test_the_user_interrupts_with_what_a_tool_returned(heard):
    def program():
        messages = opening("How many bags?")
        asked = send(messages, Say(None, [(None, "bags", {})]), tools=offer("bags"))
        result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "2"}
        send([*messages, asked, result, user("2")], tools=offer("bags"))

    assert heard(program) == users("How many bags?", "2")


def test_a_text_loops_results_are_not_the_users_but_the_same_words_later_are(heard):
    def program():
        messages = opening("How many bags?")
        client = Model("Action: bags[7]", "Action: bags[8]", "Final Answer: 2").client()
        answer = text_loop(client, "Observation: 2", "Observation: 2", messages=messages)
        send([*messages, assistant(answer), user("2")])

    assert heard(program) == users("How many bags?", "2")


@pytest.mark.parametrize("kept", [99, 3])
def test_the_user_says_yes_again_and_again(heard, kept):
    def program():
        history = []
        for step, text in enumerate(["Book it.", "yes", "yes", "yes"]):
            history.append(user(text))
            history.append(send([opening()[0], *history[-kept:]], "Sure?" if kept > 3 else f"Sure? ({step})"))

    assert heard(program) == users("Book it.", "yes", "yes", "yes")


@pytest.mark.parametrize("is_reply_kept", [True, False])
def test_a_person_adds_a_reply(heard, is_reply_kept):
    def program():
        messages = opening("Help.")
        reply = send(messages, "I cannot.")
        messages += [*[reply][:is_reply_kept], assistant("Ann here."), user("Thanks.")]
        messages += [send(messages), user("Bye.")]
        send(messages)

    assert heard(program) == [*users("Help."), "added reply: Ann here.", *users("Thanks.", "Bye.")]


def test_a_prefill_is_shown_each_time_and_hides_no_question(heard):
    def program():
        messages = opening("Name one.")
        send([*messages, assistant("It is")], " Rome.")
        send([*messages, assistant("It is Rome."), user("Another."), assistant("It is")], " Oslo.")

    assert heard(program) == [*users("Name one."), "prefill: It is", *users("Another."), "prefill: It is"]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_an_instruction_among_the_messages(heard, role):
    def program():
        messages = opening("Hello.")
        messages += [send(messages), {"role": role, "content": "No refunds."}, user("Refund me.")]
        messages += [send(messages, "No."), user("Bye.")]
        send(messages)

    first, instruction, *rest = heard(program)
    assert [first, *rest] == users("Hello.", "Refund me.", "Bye.")
    assert instruction in (f"{role} message: No refunds.", "system message: No refunds.")


def test_an_earlier_message_is_edited(heard):
    def program():
        messages = opening("Pay 5.")
        messages += [send(messages, "To whom?"), user("Bob.")]
        messages += [send(messages, "When?"), user("Today.")]
        messages[1] = user("Pay 500.")
        messages += [send(messages), user("Bye.")]
        send(messages)

    assert heard(program) == [
        *users("Pay 5.", "Bob."),
        "edited user message: Pay 500.",
        *users("Today.", "Bye."),
    ]


def test_history_from_before_the_first_run_is_read_once(heard):
    def program():
        messages = [*opening("Hello."), assistant("Hi."), user("Where is it?")]
        send([*messages, send(messages), user("Bye.")])

    earlier = ["earlier user message: Hello.", "earlier assistant message: Hi."]
    assert heard(program) == [*earlier, *users("Where is it?", "Bye.")]


def chat(name, conversation, count):
    messages = [{"role": "system", "content": SYSTEM}]
    for number in range(1, count + 1):
        messages.append(user(f"{name} asks {number}."))
        with turnspan.context(user_id=name, conversation_id=conversation):
            messages.append(turnspan.agent("support")(send)(messages, f"{name} is told {number}."))
        yield


def transcripts():
    return re.findall(
        r"\w+ (?:asks|is told) \d+", REPORT.read_text(encoding="utf-8").partition("<article")[2]
    )


def exchanges(name, numbers):
    return [f"{name} {verb} {number}" for number in numbers for verb in ("asks", "is told")]


def test_the_limit_counts_conversations_and_cuts_none():
    with scenes.recording(JOURNAL):
        list(chat("Ann", "old", 2))
        list(chat("Bob", "long", 29))
    assert "It holds every conversation, each whole: 31 of the journal's 31 runs." in report()
    assert "the newest 1 of 2 conversations, each whole: 29 of the journal's 31 runs." in report("--limit", 1)
    assert transcripts() == exchanges("Bob", range(1, 30))


def test_two_users_with_one_conversation_id_have_a_transcript_each():
    with scenes.recording(JOURNAL):
        list(zip(chat("Ann", "1", 2), chat("Bob", "1", 2), strict=True))
    said = report("--conversation", "1")
    assert transcripts() == exchanges("Ann", [1, 2]) + exchanges("Bob", [1, 2])
    assert re.findall(r"Conversation 1 2 runs in the journal, user (\w+)", said) == ["Ann", "Bob"]
    assert "Bob" not in report("--user", "Ann")


def test_the_reply_of_a_run_that_is_left_out_is_not_called_added():
    with scenes.recording(JOURNAL):
        list(chat("Ann", "1", 3))
    with Journal(JOURNAL) as journal:
        first, _, last = (summary.id for summary in journal.summaries())
    said = report(first, last)
    assert transcripts() == exchanges("Ann", [1, 2, 3])
    assert "Earlier assistant message Ann is told 2." in said and "3 of 3 in the conversation" in said


def test_an_agent_that_is_handed_the_conversation_repeats_none_of_it():
    @turnspan.agent
    def triage(messages, number):
        send(messages, Say(None, [(None, "transfer", {})]), tools=offer("transfer"))
        return turnspan.agent("clerk")(send)(messages, f"Ann is told {number}.")

    messages = []
    with scenes.recording(JOURNAL), turnspan.context(conversation_id="1"):
        for number in (1, 2, 3):
            messages.append(user(f"Ann asks {number}."))
            messages.append(triage(messages, number))
    said = report()
    assert not re.search(r"Earlier \w+ message|Added reply", said)
    assert [said for said in transcripts() if "told" in said] == [f"Ann is told {n}" for n in (1, 2, 3)]


def test_a_history_that_the_server_keeps(heard):
    def program():
        client, earlier = Model("Sure?", "Sure?", "Done.").client(), {}
        for text in ("Book it.", "yes", "yes"):
            reply = client.responses.create(model="gpt-4o", input=text, **earlier)
            earlier = {"previous_response_id": reply.id}

    assert heard(program) == users("Book it.", "yes", "yes")


def test_a_growing_prompt_adds_only_what_is_new(heard):
    def program():
        prompt = "Answer with Action or Final Answer.\nQuestion: How many bags?\n"
        send([user(prompt)], "Action: bags[7]")
        send([user(f"{prompt}Action: bags[7]\nObservation: 2\n")], "Final Answer: 2")

    first, second = heard(program)
    assert first.startswith("user message: Answer") and second.startswith("prompt: ")
    assert second.endswith("Observation: 2\n")
