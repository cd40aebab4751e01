"""The standard variables: which exporters run, and what a bad value does."""

import pytest

import turnspan

BAD = [
    "SDK_DISABLED", "TRACES_EXPORTER", "METRICS_EXPORTER", "TRACES_SAMPLER", "BSP_SCHEDULE_DELAY",
    "BSP_EXPORT_TIMEOUT", "BSP_MAX_QUEUE_SIZE", "BSP_MAX_EXPORT_BATCH_SIZE", "METRIC_EXPORT_INTERVAL",
    "METRICS_EXEMPLAR_FILTER", "ATTRIBUTE_VALUE_LENGTH_LIMIT", "SPAN_EVENT_COUNT_LIMIT",
    "EXPORTER_OTLP_PROTOCOL", "EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_HEADERS",
    "EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
]  # fmt: skip


@pytest.fixture
def run(receiver, monkeypatch):
    def run(**variables):
        for name, value in {"EXPORTER_OTLP_ENDPOINT": receiver.url, **variables}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        turnspan.instrument()
        turnspan.tool("echo")(lambda: "parcel")()
        assert turnspan.flush()
        turnspan.uninstrument()

    return run


@pytest.mark.parametrize("value", ["-1", "nan", " "])
def test_each_bad_value_warns_once_and_an_empty_one_is_unset(run, receiver, caplog, value):
    run(**dict.fromkeys(BAD, value))

    assert (len(receiver.spans()), bool(receiver.metric_bodies)) == (1, True)
    named = sorted(message.split()[1].removeprefix("OTEL_") for message in caplog.messages)
    assert named == (sorted(BAD) if value.strip() else [])


@pytest.mark.parametrize("signal", ["TRACES", "METRICS"])
@pytest.mark.parametrize(
    ("value", "is_sent", "is_printed"),
    [
        ("Console", False, True),
        ("console, OTLP", True, True),
        ("NONE", False, False),
        ("zipkin", False, False),
    ],
)
def test_each_signal_chooses_its_own_exporters(run, receiver, capsys, signal, value, is_sent, is_printed):
    run(**{f"{signal}_EXPORTER": value})

    sent = {"TRACES": bool(receiver.bodies), "METRICS": bool(receiver.metric_bodies)}
    assert sent == {"TRACES": True, "METRICS": True, signal: is_sent}
    assert ('"echo"' in capsys.readouterr().out) is is_printed


def test_event_only_keeps_content_off_spans(run, receiver):
    run(INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="EVENT_ONLY")

    assert [b"parcel" in body for body in receiver.bodies] == [False]
