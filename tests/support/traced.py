"""What a test reads back from an instrumented process."""

import gc

import turnspan


class Traced:
    """What the receiver holds. The providers are the application's own, or None if it has none."""

    def __init__(self, receiver, tracer_provider=None, meter_provider=None):
        self.receiver = receiver
        self.tracer_provider = tracer_provider
        self.meter_provider = meter_provider

    def spans(self):
        """What has arrived, decoded from OTLP, after a flush."""
        assert turnspan.flush()
        return self.receiver.spans()

    def collected_spans(self):
        gc.collect()
        return self.spans()

    def final_spans(self):
        """What has arrived after `uninstrument`, which leaves an application to flush its own providers."""
        turnspan.uninstrument()
        for provider in filter(None, [self.tracer_provider, self.meter_provider]):
            assert provider.force_flush()
        return self.receiver.spans()

    def exported_bytes(self):
        assert turnspan.flush()
        return b"".join(self.receiver.bodies + self.receiver.metric_bodies)
