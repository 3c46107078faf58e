package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/pingprog"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// idleSpan holds one turn of each timer that a quiet connection has.
const idleSpan = 5 * time.Second

// idleServer has many connections, each of which was busy once.
type idleServer struct {
	*daemon
	clients []*rpcrdma.Client
}

func compareIdleServer(compare func(comparison) error) (err error) {
	var s idleServer
	if s.daemon, err = startRpcpingServer(); err != nil {
		return err
	}
	defer s.stop()
	defer func() { err = errors.Join(err, closeAll(s.clients)) }()
	return compareAll(compare,
		comparison{name: fmt.Sprintf("%d idle, server's CPU", manyConnections), unit: "%", ours: s.percentOfCPU, peers: limit(1)},
		comparison{name: fmt.Sprintf("%d idle, server pins", manyConnections), unit: "MiB", ours: s.pinnedMiB, peers: limit(64)})
}

// prepare does its work only once, and only if a figure is wanted.
func (s *idleServer) prepare() (err error) {
	if s.clients != nil {
		return nil
	}
	s.clients, err = wideRig{address: s.address}.dial(manyConnections, new(oncrpc.Call))
	bulk := func(*frwr.Arena) *oncrpc.Call { return bulkCall(pingprog.Write, make([]byte, 64<<10)) }
	for _, client := range s.clients {
		// Each reply doubles the grant.
		for _, busy := range []loop{load{call: bulk}.loop(client, nil), load{depth: 128, call: nullCall}.loop(client, nil)} {
			for i := 0; i < 5 && err == nil; i++ {
				_, err = busy()
			}
		}
	}
	time.Sleep(idleSpan)
	return err
}

func (s *idleServer) percentOfCPU() (float64, error) {
	if err := s.prepare(); err != nil {
		return 0, err
	}
	return s.percentOver(idleSpan)
}

// limit stands in for a peer, where the goal is a figure.
func limit(figure float64) []peer {
	return []peer{{"the limit", func() (float64, error) { return figure, nil }, 1}}
}

func (d *daemon) percentOver(span time.Duration) (float64, error) {
	before, errBefore := d.cpuTime()
	time.Sleep(span)
	after, errAfter := d.cpuTime()
	return 100 * float64(after-before) / float64(span), errors.Join(errBefore, errAfter)
}

// cpuTime asks the scheduler, whose count is finer than a clock tick.
func (d *daemon) cpuTime() (total time.Duration, err error) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", d.cmd.Process.Pid))
	if len(threads) == 0 {
		return 0, errors.Join(err, errors.New("the kernel keeps no schedstat"))
	}
	for _, thread := range threads {
		ran, err := numberAfter(thread, "")
		if err != nil {
			return 0, err
		}
		total += time.Duration(ran)
	}
	return total, nil
}

func (s *idleServer) pinnedMiB() (float64, error) {
	if err := s.prepare(); err != nil {
		return 0, err
	}
	kib, err := numberAfter(fmt.Sprintf("/proc/%d/status", s.cmd.Process.Pid), "VmPin:")
	return kib / 1024, err
}

func numberAfter(path, label string) (number float64, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		_, rest, _ := strings.Cut(string(text), label)
		_, err = fmt.Sscan(rest, &number)
	}
	return number, err
}
