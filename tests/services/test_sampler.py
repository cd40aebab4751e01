"""What production/sampler.yaml keeps and drops, given copies of the workload's runs."""

from dataclasses import dataclass

import pytest
from services.copies import batches, copy_of
from services.servers import eventually
from services.stack import Stack

SAMPLER = "production/sampler.yaml"
DECIDED = "processor_tail_sampling_global_count_traces_sampled"
BY_POLICY = "processor_tail_sampling_count_traces_sampled"
COPIES = {"status": 1000, "refund": 20, "loop": 30, "outage": 40}  # only "status" is healthy


def runs_of(recording, story, count):
    """Each is its spans in the order they ended, with no score."""
    spans = [
        span.otlp for span in recording.spans.values() if span.story == story and span.operation != "score"
    ]
    spans.sort(key=lambda span: span.end_time_unix_nano)
    return [[copy_of(span, f"{story} {number}") for span in spans] for number in range(count)]


def ids(runs):
    return sorted(span.span_id.hex() for run in runs for span in run)


def send(stack, recording, runs):
    stack.send(batches((span for run in runs for span in run), recording.trace_requests[0]))


def wait_for_decisions(stack, count):
    eventually(lambda: stack.counted(DECIDED) == count, f"{count} decisions")


def wait_for_tempo(stack, runs):
    eventually(lambda: set(ids(runs)) <= set(stack.spans_in_tempo()), "the spans to go to Tempo", seconds=60)


@dataclass
class Sampled:
    stack: Stack
    runs: dict  # by story
    scores: list  # the ids of the late scores, one for each healthy run
    by_policy: dict  # how many traces each policy voted to keep
    kept: list  # the ids of the spans that went to Tempo


@pytest.fixture(scope="module")
def sampled(recording, tmp_path_factory):
    """The sampler, with its own waits, has decided every run and then been killed. Jaeger is down."""
    runs = {story: runs_of(recording, story, count) for story, count in COPIES.items()}
    [score] = [span.otlp for span in recording.spans.values() if span.operation == "score"]
    scores = [[copy_of(score, f"status {number}")] for number in range(COPIES["status"])]
    with Stack(tmp_path_factory.mktemp("sampler")) as stack:
        stack.start_tempo_stand_in()
        collector = stack.start_collector(SAMPLER)
        for copies in runs.values():
            send(stack, recording, copies)
        wait_for_decisions(stack, sum(COPIES.values()))
        send(stack, recording, scores)
        wait_for_tempo(stack, scores)
        eventually(
            lambda: stack.counted("exporter_queue_size", exporter="otlp_grpc/tempo") == 0,
            "the queue to drain",
        )
        policies = ["failed", "no-final-answer", "flagged", "costly", "run-still-open", "trace-still-open"]
        by_policy = {name: stack.counted(BY_POLICY, policy=name, decision="sampled") for name in policies}
        collector.kill()
        collector.wait()
        yield Sampled(stack, runs, ids(scores), by_policy, stack.spans_in_tempo())


@pytest.mark.parametrize("story", ["refund", "loop", "outage"])
def test_a_flagged_costly_or_failed_run_is_kept_whole(sampled, story):
    assert set(ids(sampled.runs[story])) <= set(sampled.kept)


def test_each_policy_picks_out_its_own_runs(sampled):
    assert sampled.by_policy == {
        "failed": COPIES["outage"],
        "no-final-answer": COPIES["outage"],
        "flagged": COPIES["refund"] + COPIES["loop"] + COPIES["outage"],
        "costly": COPIES["loop"],
        "run-still-open": 0,
        "trace-still-open": 0,
    }


def test_a_tenth_of_the_healthy_runs_are_kept_and_none_in_part(sampled):
    kept = set(sampled.kept)
    shares = [len(kept.intersection(ids([run]))) / len(run) for run in sampled.runs["status"]]
    assert set(shares) == {0, 1}
    assert sum(shares) / len(shares) == pytest.approx(0.1, abs=0.02)


def test_a_late_score_is_kept_though_its_run_was_dropped(sampled):
    assert set(sampled.scores) <= set(sampled.kept)


def test_no_span_goes_down_both_pipelines(sampled):
    assert len(sampled.kept) == len(set(sampled.kept))


def test_what_was_kept_outlives_a_kill_while_a_backend_is_down(sampled, recording):
    stack = sampled.stack
    stack.start_jaeger()
    stack.start_collector(SAMPLER)
    eventually(lambda: stack.spans_in_jaeger(recording.service) == sampled.kept, "Jaeger to store every span")


def test_a_run_that_outlasts_the_wait_is_kept_whole(stack, recording):
    stack.start_tempo_stand_in()
    stack.start_collector(SAMPLER, "--set=processors.tail_sampling.decision_wait=2s")
    runs = [run for story in COPIES for run in runs_of(recording, story, 20)]
    # Nothing is wrong with any run at its first model call.
    send(stack, recording, [run[:1] for run in runs])
    wait_for_decisions(stack, len(runs))
    for policy in ("run-still-open", "trace-still-open"):
        assert stack.counted(BY_POLICY, policy=policy, decision="sampled") == len(runs)
    send(stack, recording, [run[1:] for run in runs])
    wait_for_tempo(stack, runs)


def test_a_run_that_missed_the_cache_is_kept_for_its_cost_and_not_as_flagged(stack, long_reads):
    stack.start_tempo_stand_in()
    stack.start_collector(SAMPLER, "--set=processors.tail_sampling.decision_wait_after_root_received=1s")
    missed, healthy = runs_of(long_reads, "clock", 3), runs_of(long_reads, "reading", 2)
    send(stack, long_reads, missed + healthy)
    wait_for_decisions(stack, 5)
    votes = [stack.counted(BY_POLICY, policy=name, decision="sampled") for name in ("costly", "flagged")]
    assert votes == [3, 0]
    wait_for_tempo(stack, missed)


def test_a_sampler_that_is_stopped_decides_what_it_holds(stack, recording):
    collector = stack.start_collector(SAMPLER)
    runs = runs_of(recording, "outage", 20)
    send(stack, recording, runs)
    collector.terminate()
    assert collector.wait(60) == 0
    stack.start_tempo_stand_in()
    stack.start_collector(SAMPLER)
    wait_for_tempo(stack, runs)
