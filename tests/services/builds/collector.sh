go run go.opentelemetry.io/collector/cmd/builder@v0.165.0 --config "$(dirname "$0")/collector.yaml"
