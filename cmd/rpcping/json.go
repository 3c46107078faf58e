package main

import (
	"encoding/json"
	"io"
	"math"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
)

// report is what --json prints. In a sweep, its figures cover all sizes together.
type report struct {
	Transport string `json:"transport"`
	Address   string `json:"address"`
	Device    string `json:"device"`
	Simulated bool   `json:"simulated"`
	GID       string `json:"gid,omitempty"`
	MTU       int    `json:"mtu,omitempty"`
	Register  string `json:"register,omitempty"`

	Op          string  `json:"op"`
	Program     uint32  `json:"program"`
	Version     uint32  `json:"version"`
	Procedure   uint32  `json:"procedure"`
	Verify      bool    `json:"verify"`
	Connections int     `json:"connections"`
	Depth       int     `json:"depth"`
	Rate        float64 `json:"rate,omitempty"`

	figures
	Sweep       []figures `json:"sweep,omitempty"`
	Interrupted bool      `json:"interrupted"`
	Error       string    `json:"error,omitempty"`
}

type figures struct {
	Size           int     `json:"size"`
	Calls          int64   `json:"calls"`
	Errors         int64   `json:"errors"`
	Seconds        float64 `json:"seconds"`
	CallsPerSecond float64 `json:"calls_per_s"`
	MBPerSecond    float64 `json:"mb_per_s"`
	Min            float64 `json:"min_us"`
	P50            float64 `json:"p50_us"`
	P90            float64 `json:"p90_us"`
	P99            float64 `json:"p99_us"`
	P999           float64 `json:"p999_us"`
	Max            float64 `json:"max_us"`
}

func figuresOf(size int, r *load.Result) figures {
	at := func(percent float64) float64 { return float64(r.Percentile(percent)) / 1000 }
	return figures{
		Size: size, Calls: r.Calls, Errors: r.Errors, Seconds: r.Elapsed.Seconds(),
		CallsPerSecond: math.Round(r.CallsPerSecond()*1e3) / 1e3, MBPerSecond: math.Round(r.MBPerSecond()*1e6) / 1e6,
		Min: at(0), P50: at(50), P90: at(90), P99: at(99), P999: at(99.9), Max: at(100),
	}
}

func (p *pinger) report(failure error, interrupted bool) report {
	r := report{
		Transport: p.target.transport, Address: p.target.address(),
		Device: p.route.Device, Simulated: p.route.simulated, MTU: p.route.MTU, Register: p.route.strategy,
		Op: p.spec.Op.String(), Program: p.spec.Program, Version: p.spec.Version, Procedure: p.spec.Procedure,
		Verify: p.spec.Verify, Connections: p.threads, Depth: p.depth, Rate: p.rate,
		figures: figuresOf(p.spec.Size, p.total), Interrupted: interrupted,
	}
	if p.route.GID.IsValid() {
		r.GID = p.route.GID.String()
	}
	if p.several() {
		r.Sweep = p.runs
	}
	if failure != nil {
		// A script that looks only at the count must not take a failed dial for success.
		r.Error, r.Errors = failure.Error(), max(r.Errors, 1)
	}
	return r
}

func printJSON(w io.Writer, v any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(v)
}
