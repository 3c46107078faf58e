package load

import (
	"math"
	"time"

	hdrhistogram "github.com/HdrHistogram/hdrhistogram-go"
)

// longest is what any longer round trip counts as.
const longest = time.Hour

// newHistogram counts nanoseconds, to three significant digits.
func newHistogram() *hdrhistogram.Histogram { return hdrhistogram.New(1, int64(longest), 3) }

// Result is what a run measured.
type Result struct {
	Calls   int64 // that succeeded
	Errors  int64
	Bytes   int64 // of data in the calls that succeeded
	Elapsed time.Duration
	Latency *hdrhistogram.Histogram // of the calls that succeeded, in nanoseconds
}

// NewResult returns the Result of no calls.
func NewResult() *Result { return &Result{Latency: newHistogram()} }

// Add counts in a run that came after those in r.
func (r *Result) Add(other *Result) {
	r.Calls += other.Calls
	r.Errors += other.Errors
	r.Bytes += other.Bytes
	r.Elapsed += other.Elapsed
	r.Latency.Merge(other.Latency)
}

// Percentile returns the round trip that p percent of the calls did not exceed.
// Zero gives the shortest.
func (r *Result) Percentile(p float64) time.Duration {
	if r.Calls == 0 {
		return 0
	}
	return time.Duration(max(r.Latency.Min(), r.Latency.ValueAtPercentile(p)))
}

// CallsPerSecond returns the rate of calls that succeeded.
func (r *Result) CallsPerSecond() float64 { return r.perSecond(r.Calls) }

// MBPerSecond returns the bandwidth, in millions of bytes.
func (r *Result) MBPerSecond() float64 { return r.perSecond(r.Bytes) / 1e6 }

func (r *Result) perSecond(n int64) float64 { return float64(n) / max(r.Elapsed, 1).Seconds() }

// Bucket counts the round trips above the bucket before it, and up to Limit.
type Bucket struct {
	Limit time.Duration
	Calls int64
}

// Buckets divides the calls among at most n buckets. All but the last are in
// equal ratio up to the 99th percentile, so that a few slow calls do not
// squeeze the rest into one.
func (r *Result) Buckets(n int) []Bucket {
	if r.Calls == 0 {
		return nil
	}
	low, high := float64(max(r.Percentile(0), 1)), float64(r.Percentile(99))
	var buckets []Bucket
	add := func(limit time.Duration) {
		if len(buckets) == 0 || limit > buckets[len(buckets)-1].Limit {
			buckets = append(buckets, Bucket{Limit: limit})
		}
	}
	// Steps under 2% would look alike in print.
	steps := min(n-1, int(math.Log(high/low)/math.Log(1.02)))
	for i := 1; i < steps; i++ {
		add(time.Duration(low * math.Pow(high/low, float64(i)/float64(steps))))
	}
	add(r.Percentile(99))
	add(r.Percentile(100))
	at := 0
	for _, bar := range r.Latency.Distribution() {
		for at < len(buckets)-1 && time.Duration(bar.From) > buckets[at].Limit {
			at++
		}
		buckets[at].Calls += bar.Count
	}
	return buckets
}
