"""`turnspan show`"""

import argparse
from collections.abc import Iterator
from contextlib import suppress

from turnspan._base.errors import UsageError
from turnspan._offline.cli import options
from turnspan._offline.conversation import Conversation, Said
from turnspan._offline.journal.conversations import Conversations
from turnspan._offline.journal.reader import Journal
from turnspan._offline.journal.selection import Selection
from turnspan._offline.printing.tables import print_json
from turnspan._offline.show.nesting import Nesting
from turnspan._offline.show.run_json import conversation_json, run_json
from turnspan._offline.show.transcript import conversation_transcript, transcript
from turnspan._text.terminal import counted, harmless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=f"{options.RUN_HELP} (default: last)")
    parser.add_argument("--turn", type=int, metavar="N", help="only this turn")
    parser.add_argument(
        "--conversation", type=options.text, metavar="ID", help="print all of its runs as one transcript"
    )
    parser.add_argument("--user", type=options.text, metavar="ID", help="whose, if users share that id")
    parser.add_argument("--full", action="store_true", help="cut no text, and add every model and tool call")
    parser.add_argument(
        "--hash", metavar="SHA256", help="print the observation or prompt whose hash starts so, not a run"
    )
    options.add_journal(parser)
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    _check_combination(arguments)
    with options.open_journal(arguments) as journal:
        if arguments.hash is not None:
            _show_text(journal, arguments)
        elif arguments.conversation is not None:
            _show_conversation(journal, arguments)
        else:
            _show_run(Nesting.load(journal, "last" if arguments.run is None else arguments.run), arguments)
    return 0


def _check_combination(arguments: argparse.Namespace) -> None:
    names_a_run = arguments.run is not None or arguments.turn is not None
    if arguments.hash is not None and names_a_run:
        raise UsageError("--hash finds a text in the whole journal, so it takes no run and no --turn")
    if arguments.conversation is not None and (names_a_run or arguments.hash is not None):
        raise UsageError("--conversation shows all of its runs, so it takes no run, no --turn and no --hash")
    if arguments.user is not None and arguments.conversation is None:
        raise UsageError("--user says whose conversation to show, so it needs --conversation")


def _show_run(nesting: Nesting, arguments: argparse.Namespace) -> None:
    run, only = nesting.run, arguments.turn
    named = [group.turn for group in run.pending] + [problem.turn for problem in nesting.problems]
    if only not in (None, *(turn.index for turn in run.turns), *named):
        raise UsageError(f"run {run.id} has no turn {only}; it has {counted(len(run.turns), 'turn')}")
    if arguments.json:
        print_json(run_json(nesting, only))
    else:
        for line in transcript(nesting, full=arguments.full, only_turn=only):
            print(line)


def _show_conversation(journal: Journal, arguments: argparse.Namespace) -> None:
    runs = _read_in_order(journal, _runs_of(journal, arguments.conversation, arguments.user))
    if arguments.json:
        print_json(conversation_json(arguments.conversation, runs))
    else:
        for line in conversation_transcript(runs, full=arguments.full):
            print(line)


def _runs_of(journal: Journal, conversation: str, user: str | None) -> list[str]:
    """Return the outermost runs of one user's conversation, oldest first."""
    conversations, runs = Conversations(journal), journal.summaries(Selection(conversation=conversation))
    by_user = {run.user or "": run.id for run in runs if user in (None, run.user or "")}
    if not by_user:
        whose = "" if user is None else f" of user {user!r}"
        raise UsageError(
            f"no run{whose} is in the conversation {conversation!r}; `turnspan show RUN` names a run's"
        )
    if len(by_user) > 1:
        some = ", ".join(map(repr, list(by_user)[:3])) + " and more" * (len(by_user) > 3)
        raise UsageError(f"several users have a conversation {conversation!r}; choose with --user: {some}")
    return conversations.runs_with(*by_user.values())


def _read_in_order(journal: Journal, run_ids: list[str]) -> Iterator[tuple[Nesting, list[list[Said]]]]:
    """Yield each run with its turns' messages. A damaged run is passed over, with a warning."""
    conversation, follows_gap = Conversation(), False
    for run_id in run_ids:
        try:
            nesting = Nesting.load(journal, run_id)
        except UsageError as damage:
            options.warn(f"left out of the conversation and its total: {damage}")
            follows_gap = True
        else:
            yield nesting, conversation.read(nesting.run, follows_gap=follows_gap)
            follows_gap = False
            for nested_id in list(nesting.family.runs)[1:]:  # after a handoff, the reply is a nested run's
                with suppress(UsageError):  # the transcript has said that it is damaged
                    conversation.read_nested(journal.run(nested_id))


def _show_text(journal: Journal, arguments: argparse.Namespace) -> None:
    digest = journal.full_hash(arguments.hash)
    text = journal.text(digest)
    if text is None:
        raise UsageError(f"the text stored as {digest} was changed; `turnspan verify` says where")
    if arguments.json:
        print_json({"sha256": digest, "text": text})
    else:
        print(harmless(text))
