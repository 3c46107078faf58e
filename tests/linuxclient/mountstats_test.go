package linuxclient

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// transportCounters names the numbers after "xprt: rdma" in mountstats, as
// xprt_rdma_print_stats prints them.
var transportCounters = strings.Fields(`port binds connects connect_time idle_time sends receives bad_xids
	requests_queued backlog read_chunks write_chunks reply_chunks rdma_request_bytes rdma_reply_bytes
	pullup_bytes fixup_bytes hardway_registrations failed_marshals bad_replies nomsg_calls
	mrs_recycled mrs_orphaned mrs_allocated local_invalidations empty_send_contexts replies_waiting_for_send`)

// stats holds a mount's transport counters, and each procedure's count of calls.
// "resent" and "timeouts" are sums over the procedures.
type stats map[string]int64

func (m mount) stats(t testing.TB) stats {
	t.Helper()
	all, err := os.ReadFile("/proc/self/mountstats")
	must.OK(t, err)
	_, text, _ := strings.Cut(string(all), " mounted on "+m.mounted+" ")
	text, _, _ = strings.Cut(text, "\ndevice ")
	text, procedures, _ := strings.Cut(text, "per-op statistics\n")
	_, transport, _ := strings.Cut(text, "xprt:\trdma ")
	s, values := stats{}, numbers(t, transport)
	if len(values) != len(transportCounters) {
		t.Fatalf("mountstats has %d counters of an RDMA transport; want %d:\n%s", len(values), len(transportCounters), all)
	}
	for i, value := range values {
		s[transportCounters[i]] = value
	}
	for line := range strings.Lines(strings.TrimSpace(procedures)) {
		name, counters, _ := strings.Cut(strings.TrimSpace(line), ":")
		values := numbers(t, counters) // calls, transmissions, timeouts, ...
		s[name] = values[0]
		s["resent"] += values[1] - values[0]
		s["timeouts"] += values[2]
	}
	return s
}

func numbers(t testing.TB, text string) (values []int64) {
	t.Helper()
	for _, field := range strings.Fields(text) {
		value, err := strconv.ParseInt(field, 10, 64)
		must.OK(t, err)
		values = append(values, value)
	}
	return values
}

func (s stats) wantNoTrouble(t testing.TB) {
	t.Helper()
	t.Log(s)
	if s["connects"] != 1 {
		t.Errorf("the client connected %d times; want once", s["connects"])
	}
	for _, name := range []string{"bad_xids", "bad_replies", "mrs_recycled", "mrs_orphaned", "resent", "timeouts"} {
		if s[name] != 0 {
			t.Errorf("mountstats counts %d %s; want none", s[name], name)
		}
	}
	// The client starts with one batch of memory regions. While it waits for more,
	// each try counts as a failed marshal. Any other would fail the system call.
	const regionsInBatch = 11 // on rxe and on mlx5
	if s["failed_marshals"] > 0 && s["mrs_allocated"] <= regionsInBatch {
		t.Errorf("mountstats counts %d failed_marshals, and no lack of regions", s["failed_marshals"])
	}
}

// wantUsed shows that a test reached the forms that it is meant to.
func (s stats) wantUsed(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if s[name] == 0 {
			t.Errorf("mountstats counts no %s", name)
		}
	}
}
