package main

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func metricsPage(server *rpcrdma.Server) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{server})
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return mux
}

// collector reads Stats once for each scrape, so calls pay nothing for their metrics.
type collector struct{ server *rpcrdma.Server }

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	add := func(kind prometheus.ValueType, name string, value float64, help string) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("blobcache_"+name, help, nil, nil), kind, value)
	}
	s := c.server.Stats()
	add(counter, "connections_total", float64(s.Connections), "Connections accepted.")
	add(counter, "calls_total", float64(s.Served), "Calls received.")
	add(counter, "cancelled_calls_total", float64(s.CancelledByPeer), "Calls whose caller gave up.")
	add(counter, "failed_handlers_total", float64(s.FailedHandlers), "Handlers that panicked or failed.")
	add(counter, "sent_bytes_total", float64(s.BytesSent), "Bytes sent, with bulk data.")
	add(counter, "received_bytes_total", float64(s.BytesReceived), "Bytes received, with bulk data.")
	add(gauge, "calls_in_flight", float64(s.InFlight), "Calls being served.")
	add(gauge, "pinned_bytes", float64(s.Pinned), "Memory registered with the adapter.")
}
