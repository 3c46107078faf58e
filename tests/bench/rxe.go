package main

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

func init() {
	register(suite{
		name: "rxe",
		about: "Verbena against perftest, a minimal C client and the kernel's NFS server, on Soft-RoCE in the guest.\n" +
			"Each client and server is a process of its own. Times are whole round trips.",
		rounds: 7,
		guest:  guest.RXE,
		run:    runRXE,
	})
}

// roundTrips is how many go into one figure of latency.
const roundTrips = 3000

func runRXE(compare func(comparison) error) error {
	server, err := startRpcpingServer()
	if err != nil {
		return err
	}
	defer server.stop()
	var all []comparison
	for _, op := range []string{"send", "write", "read"} {
		latency, bandwidth := latencyTest(op), verbsTest{op, "bw", 64 << 10, 128, 500}
		all = append(all,
			comparison{name: "verbs " + op + ", 2 B", unit: "µs", operations: roundTrips, ours: latency.ours, peers: []peer{{latency.program(), latency.perftest, 1 / 1.05}}},
			comparison{name: "verbs " + op + ", 64 KiB", unit: "MB/s", rate: true, operations: float64(bandwidth.count), ours: bandwidth.ours, peers: []peer{{bandwidth.program(), bandwidth.perftest, 0.95}}})
	}
	null := func(key, address string) measurement { return rpcping(key, "%s -c %d", address, roundTrips) }
	all = append(all,
		comparison{name: "rpcping to our server", unit: "µs", operations: roundTrips, ours: null("p50_us", server.address), peers: []peer{
			{"ib_send_lat", latencyTest("send").perftest, 1 / 1.15}}},
		comparison{name: "C client to our server", unit: "µs", operations: roundTrips, ours: baseline("p50_us", server.address, "spin"), peers: []peer{
			{"the same to nfsd", baseline("p50_us", nfsd, "spin"), 1.7}}},
		comparison{name: "rpcping to nfsd", unit: "µs", operations: roundTrips, ours: null("p50_us", nfsd), peers: []peer{
			{"C client, spinning", baseline("p50_us", nfsd, "spin"), 1 / 1.1}}},
		comparison{name: "rpcping to nfsd, p99", unit: "µs", operations: roundTrips, ours: null("p99_us", nfsd), peers: []peer{
			{"C client, sleeping", baseline("p99_us", nfsd, "sleep"), 1 / 1.5},
			{"asyncpreemptoff=1", rpcpingWith("GODEBUG=asyncpreemptoff=1", "p99_us", "%s -c %d", nfsd, roundTrips), 0}}})
	// The server writes what the client reads, and reads what it writes.
	for _, ops := range [][2]string{{"read", "write"}, {"write", "read"}} {
		raw := verbsTest{ops[1], "bw", 1 << 20, 8, 64}
		all = append(all, comparison{
			name: fmt.Sprintf("rpcping %s, 1 MiB", ops[0]), unit: "MB/s", rate: true, operations: float64(raw.count),
			ours:  rpcping("mb_per_s", "%s --op %s --size %d --depth %d -c %d", server.address, ops[0], raw.size, raw.depth, raw.count),
			peers: []peer{{raw.program(), raw.perftest, 0.9}},
		})
	}
	all = append(all, comparison{name: "start, call and exit", unit: "ms", operations: 1, ours: wholeProcess(programs.rpcping, "%s -c 1 -v 4", nfsd), peers: []peer{
		{"C client", wholeProcess(programs.baseline, "%s 20049 null 1 sleep", guestHost), 0}}})
	return compareAll(compare, all...)
}
