# Jaeger 2.12, without its web pages.
go mod init x
go get -tool github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0
go build -o . tool
