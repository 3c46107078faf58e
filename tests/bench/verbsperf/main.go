// Command verbsperf is perftest's six basic tests on package uverbs, with the
// same loops: every request is signaled, and both sides spin.
//
//	verbsperf [-serve] [-size N] [-inline] [-depth N] [-count N] send|write|read lat|bw HOST:PORT
//
// The client prints the median round trip in µs, or millions of bytes a second.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/verbena-rdma/verbena/uverbs"
)

type test struct {
	op                 uverbs.Opcode
	size, depth, count int
	serve, inline      bool
}

func main() {
	var t test
	flag.BoolVar(&t.serve, "serve", false, "be the server")
	flag.BoolVar(&t.inline, "inline", false, "copy the data into the request")
	flag.IntVar(&t.size, "size", 2, "bytes in each message")
	flag.IntVar(&t.depth, "depth", 1, "requests in flight")
	flag.IntVar(&t.count, "count", 1000, "messages")
	flag.Parse()
	op, known := map[string]uverbs.Opcode{"send": uverbs.OpSend, "write": uverbs.OpWrite, "read": uverbs.OpRead}[flag.Arg(0)]
	loop := map[string]func(*side) (float64, error){"lat": (*side).latency, "bw": (*side).bandwidth}[flag.Arg(1)]
	if !known || loop == nil || flag.NArg() != 3 || min(t.size, t.depth, t.count-1) < 1 {
		fmt.Fprintln(os.Stderr, "usage: verbsperf [FLAGS] send|write|read lat|bw HOST:PORT, with a size and a depth from 1, and a count from 2")
		os.Exit(2)
	}
	t.op = op
	if err := t.run(flag.Arg(2), loop); err != nil {
		fmt.Fprintln(os.Stderr, "verbsperf:", err)
		os.Exit(1)
	}
}

// run leaves the closing to the end of the process.
func (t test) run(address string, loop func(*side) (float64, error)) error {
	s := &side{test: t}
	if err := s.connect(address); err != nil {
		return err
	}
	figure, err := loop(s)
	// A client that has finished may disconnect before the server's last poll.
	if t.serve && (err == nil || errors.Is(err, uverbs.StatusFlushed)) {
		<-s.conn.Context().Done()
		return nil
	}
	if err != nil {
		return err
	}
	fmt.Println(figure)
	return s.conn.Disconnect()
}
