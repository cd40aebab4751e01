"""Our own providers, and their delivery over OTLP."""
