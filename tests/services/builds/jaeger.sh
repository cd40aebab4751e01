# Jaeger 2.12, without its web pages. Its speed is not measured, and unoptimised code builds sooner.
go mod init x
go get -tool github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0
go build -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o . tool
