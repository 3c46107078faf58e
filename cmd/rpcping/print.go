package main

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/verbena-rdma/verbena/cmd/rpcping/internal/load"
	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
)

const (
	histogramRows  = 10
	histogramWidth = 44
)

// printf prints one line. A closed pipe ends the process by its signal, except with --plot.
func printf(w io.Writer, format string, args ...any) { _, _ = fmt.Fprintf(w, format+"\n", args...) }

func (p *pinger) printHeader() {
	printf(p.text, "%s", p.describeRoute())
	printf(p.text, "%s, %s\n", p.describeCall(), p.describeLoad())
	if p.several() {
		printf(p.text, sweepRow, "size", "calls", "calls/s", "MB/s", "min", "p50", "p99", "max")
	}
}

func (p *pinger) describeRoute() string {
	address := cli.Text(p.target.address())
	if p.target.transport == tcp {
		return "tcp " + address
	}
	return fmt.Sprintf("rdma %s: device %s port %d, GID %v, MTU %d", address, cli.Text(p.route.Device), p.route.Port, p.route.GID, p.route.MTU)
}

func (p *pinger) describeCall() string {
	switch spec := p.spec; {
	case spec.Op != pingprog.Null && p.several():
		return fmt.Sprintf("%v of %s to %s", spec.Op, byteCount(p.sizes[0]), byteCount(spec.Size))
	case spec.Op != pingprog.Null:
		return fmt.Sprintf("%v of %s", spec.Op, byteCount(spec.Size))
	case spec.Procedure == 0:
		return fmt.Sprintf("NULL of program %d version %d", spec.Program, spec.Version)
	default:
		return fmt.Sprintf("procedure %d of program %d version %d", spec.Procedure, spec.Program, spec.Version)
	}
}

func (p *pinger) describeLoad() string {
	var parts []string
	if p.spec.Verify && p.spec.Op != pingprog.Null {
		parts = append(parts, "every byte verified")
	}
	if p.spec.Op != pingprog.Null && p.target.transport == rdma {
		parts = append(parts, "registration: "+p.route.strategy)
	}
	parts = append(parts, english.Plural(p.threads, "connection", ""), fmt.Sprintf("depth %d", p.depth))
	if p.rate > 0 {
		parts = append(parts, humanize.Commaf(p.rate)+" calls/s offered")
	}
	return strings.Join(parts, ", ")
}

const sweepRow = "%9s %9s %10s %9s %9s %9s %9s %9s"

func printRow(w io.Writer, run figures) {
	printf(w, sweepRow, byteCount(run.Size), humanize.Comma(run.Calls), figure(run.CallsPerSecond), figure(run.MBPerSecond),
		micros(run.Min), micros(run.P50), micros(run.P99), micros(run.Max))
}

func (p *pinger) printSummary(interrupted bool) {
	r := p.total
	summary := fmt.Sprintf("%s, %s in %s: %s calls/s", counted(r.Calls, "call"), counted(r.Errors, "error"), span(r.Elapsed), figure(r.CallsPerSecond()))
	if p.spec.Op != pingprog.Null {
		summary += ", " + figure(r.MBPerSecond()) + " MB/s"
	}
	if interrupted {
		summary += " (interrupted)"
	}
	printf(p.text, "%s", summary)
	if r.Calls == 0 {
		return
	}
	const row = "%10s%10s%10s%10s%10s%10s"
	printf(p.text, "\n"+row, "min", "p50", "p90", "p99", "p99.9", "max")
	printf(p.text, row+"\n", span(r.Percentile(0)), span(r.Percentile(50)), span(r.Percentile(90)),
		span(r.Percentile(99)), span(r.Percentile(99.9)), span(r.Percentile(100)))
	printHistogram(p.text, r)
}

func printHistogram(w io.Writer, r *load.Result) {
	buckets := r.Buckets(histogramRows)
	var tallest int64
	for _, b := range buckets {
		tallest = max(tallest, b.Calls)
	}
	digits := len(humanize.Comma(tallest))
	for _, b := range buckets {
		bar := strings.Repeat("█", int(b.Calls*histogramWidth/tallest))
		if bar == "" && b.Calls > 0 {
			bar = "▏"
		}
		printf(w, "  ≤ %7s  %-*s %*s %5.1f%%", span(b.Limit), histogramWidth, bar, digits, humanize.Comma(b.Calls), 100*float64(b.Calls)/float64(r.Calls))
	}
}

func counted(n int64, noun string) string {
	return humanize.Comma(n) + " " + english.PluralWord(int(min(n, 2)), noun, "")
}

func byteCount(n int) string {
	if n == 0 {
		return "0 B"
	}
	return cli.Size(n).String()
}

// figure writes a number with at least three significant digits.
func figure(v float64) string {
	if v >= 99.95 || v == 0 {
		return humanize.Comma(int64(math.Round(v)))
	}
	return strconv.FormatFloat(v, 'f', min(4, 2-int(math.Floor(math.Log10(v*1.0005)))), 64)
}

func micros(n float64) string { return span(time.Duration(math.Round(n * float64(time.Microsecond)))) }

// span writes a time in the unit that gives it three digits.
func span(d time.Duration) string {
	v := float64(d)
	if v < 1000 {
		return fmt.Sprintf("%d ns", int64(d))
	}
	for _, unit := range []string{"µs", "ms"} {
		if v /= 1000; v < 999.5 {
			return figure(v) + " " + unit
		}
	}
	return figure(v/1000) + " s"
}
