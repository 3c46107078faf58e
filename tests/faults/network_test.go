//go:build linux

package faults

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/doctor"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// quickAck shortens the wait for a lost packet, which is half a second by default.
const quickAck = 60 * time.Millisecond

func onAWire(t *testing.T, strategy frwr.Strategy) (s *scene, near, far *rdmatest.Device) {
	near, far = rdmatest.Veth(t)
	s = newScene(t, near, far, strategy)
	s.plan.CM.AckTimeout = quickAck
	return s, near, far
}

// impair must first be called before any traffic. rxe fails a queue pair if its
// own host refuses a packet, as it does while a queue is put in place, or is full.
func (s *scene) impair(ends []*rdmatest.Device, netem ...string) {
	s.Helper()
	for _, end := range ends {
		stage.Netem(s, end, append([]string{"limit", "100000"}, netem...)...)
	}
}

// outlast waits until an outage has ended a client's calls and its connection.
func (s *scene) outlast(v *server, c *client, begin func()) {
	s.Helper()
	s.awaitHealth()
	ended := c.count()
	v.whileBusy(begin)
	s.awaitExpiry()
	s.await("the connection's end", func() bool { return c.count() > ended })
}

func (s *scene) wantFullRecovery(v *server, c *client) {
	s.Helper()
	s.awaitHealth()
	c.stop()
	s.await("the server to drop its connections", func() bool { return v.open() == 0 })
}

// Neither side is told of this outage, as when a switch fails.
func TestCutWire(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s, near, far := onAWire(t, strategy)
		s.plan.Deadline = shortDeadline
		ends := []*rdmatest.Device{near, far}
		s.impair(ends)
		server, client := s.serve(), s.call()
		for range *rounds {
			s.outlast(server, client, func() { s.impair(ends, "loss", "100%") })
			s.impair(ends)
		}
		s.wantFullRecovery(server, client)
	})
}

// The server's device has acknowledged every call, so the client has nothing
// in flight whose loss would show it that the server has gone.
func TestServerVanishesWhileCallsWait(t *testing.T) {
	s, near, far := onAWire(t, frwr.Auto)
	s.plan.Deadline = 10 * waitLimit
	ends := []*rdmatest.Device{near, far}
	s.impair(ends)
	server, client := s.spawnServer(), s.call()
	s.awaitHealth()
	server.signal(syscall.SIGSTOP)
	s.await("the wire to fall silent", func() bool {
		before := s.counter(near, "sent_pkts")
		time.Sleep(10 * quickAck)
		return s.counter(near, "sent_pkts") == before
	})
	s.impair(ends, "loss", "100%")
	server.kill()
	s.await("the connection's end", func() bool { return client.count() > 0 })
	if cause := client.since(0)[0]; !errors.Is(cause, uverbs.StatusRetryExceeded) {
		t.Errorf("the connection ended with: %v", cause)
	}
	s.impair(ends)
	server = s.spawnServer()
	s.awaitHealth()
	client.stop()
	server.stop()
}

func TestLinkDown(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s, near, far := onAWire(t, strategy)
		s.plan.Deadline, s.plan.Listen = shortDeadline, everyAddress
		server, client := s.serve(), s.call()
		// The ends take turns, and each strategy begins with another.
		end, other := near, far
		if strategy == frwr.Windows {
			end, other = far, near
		}
		for range *rounds {
			link, err := netlink.LinkByName(end.Netdev)
			must.OK(t, err)
			s.outlast(server, client, func() { must.OK(t, netlink.LinkSetDown(link)) })
			must.OK(t, netlink.LinkSetUp(link))
			s.revive(end)
			s.revive(other)
			end, other = other, end
		}
		s.wantFullRecovery(server, client)
	})
}

// revive adds a device anew if the kernel has left it unable to connect, for any
// program. When a link goes down, rxe_flush_qps fails every queue pair, also
// the one that carries connection requests, and nothing restarts that one.
func (s *scene) revive(d *rdmatest.Device) {
	s.Helper()
	dead := func(qp rdmanl.QP) bool { return qp.Type == rdmanl.TypeGSI && qp.State == rdmanl.QPError }
	if slices.ContainsFunc(ask(s, d.Name, (*rdmanl.Conn).QPs), dead) {
		s.Logf("the kernel has stopped %s's queue pair 1", d.Name)
		cures := func(f doctor.Finding) bool { return strings.Contains(f.Cure, "rxe delete "+d.Name) }
		if findings := doctor.Examine(); !slices.ContainsFunc(findings, cures) {
			s.Errorf("the doctor has no cure for %s: %+v", d.Name, findings)
		}
		s.finish("the deletion of "+d.Name, func() error { return stage.Delete(d) })
		must.OK(s.T, stage.Add(d))
	}
}

func TestLossAndReordering(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s, near, far := onAWire(t, strategy)
		ends := []*rdmatest.Device{near, far}
		// The packets that skip the delay overtake the others.
		s.impair(ends, "loss", "2%", "delay", "1ms", "reorder", "2%")
		s.serve()
		client := s.call()
		for range 4 * *rounds {
			s.awaitHealth()
		}
		for _, end := range ends {
			s.await("a gap in what "+end.Name+" receives", func() bool { return s.counter(end, "out_of_seq_request") > 0 })
			t.Logf("%s saw %d of %d packets out of sequence", end.Name, s.counter(end, "out_of_seq_request"), s.counter(end, "rcvd_pkts"))
		}
		s.wantNoExpiry()
		for _, cause := range client.since(0) {
			// When rxe resends a request, req_retry also takes it back over the binds
			// that follow, and those fail the second time.
			rebound := strategy == frwr.Windows && errors.Is(cause, uverbs.StatusBind)
			// Either side can run out of retries, and the server then disconnects.
			if !rebound && !errors.Is(cause, uverbs.StatusRetryExceeded) && !errors.Is(cause, rdmacm.ErrDisconnected) {
				t.Errorf("loss ended a connection with: %v", cause)
			}
		}
	})
}

func (s *scene) counter(d *rdmatest.Device, name string) uint64 {
	return ask(s, d.Name, func(conn *rdmanl.Conn, device uint32) (map[string]uint64, error) { return conn.Counters(device, 1) })[name]
}
