# Prometheus 3.16 and promtool, without their web pages. Nothing is scraped, so service discovery is left out.
# Their speed is not measured, and unoptimised code builds sooner.
go mod init x
go get -tool github.com/prometheus/prometheus/cmd/{prometheus,promtool}@v0.316.0
go build -tags remove_all_sd -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o . tool
