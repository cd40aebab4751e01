# Prometheus 3.16 and promtool, without their web pages.
go mod init x
go get -tool github.com/prometheus/prometheus/cmd/{prometheus,promtool}@v0.316.0
go build -o . tool
