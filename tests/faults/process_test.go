//go:build linux

package faults

import (
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func oneDevice(t *testing.T, strategy frwr.Strategy) *scene {
	d := rdmatest.Guest(t)
	s := newScene(t, d, d, strategy)
	// No packet is lost here, and a busy host must not make it seem so.
	s.plan.CM.AckTimeout = waitLimit / 8
	return s
}

func (s *scene) spawnServer() *child { return s.spawn(true) }
func (s *scene) spawnClient() *child { return s.spawn(false) }

func TestKilledServer(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s := oneDevice(t, strategy)
		server := s.spawnServer()
		client := s.call()
		const mostExtraRounds = 20
		// It goes on until a kill has caught both a safe call and another.
		for round := 0; round < *rounds || client.Stats().Resends == 0 || s.journal.unknown.Load() == 0; round++ {
			if round > *rounds+mostExtraRounds {
				t.Fatalf("%d calls had an unknown outcome: %+v", s.journal.unknown.Load(), client.Stats())
			}
			s.awaitHealth()
			server.kill()
			server = s.spawnServer()
			s.awaitHealth()
		}
		client.stop()
		server.stop()
		s.wantNoExpiry()
	})
}

func TestKilledClient(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s := oneDevice(t, strategy)
		server := s.serve()
		bystander := s.call()
		for range *rounds + 1 {
			client := s.spawnClient()
			s.awaitCallsBeside(bystander)
			client.kill()
			s.await("the server to drop the dead client", func() bool { return server.open() == 1 })
		}
		s.awaitHealth()
		s.wantUnharmed(bystander)
	})
}

// awaitCallsBeside waits until some other client has made calls of every shape.
func (s *scene) awaitCallsBeside(c *client) {
	s.Helper()
	others := func() int { return int(s.journal.lastID.Load()) - int(c.Stats().Calls) }
	before := others()
	s.await("the other client's calls", func() bool { return others() > before+4*(callers+pipelineDepth) })
}

// wantUnharmed checks that a client has kept its first connection, and that no call failed.
func (s *scene) wantUnharmed(c *client) {
	s.Helper()
	if stats := c.Stats(); stats.Disconnects+stats.Cancellations > 0 {
		s.Errorf("the client was disturbed: %v, %+v", c.since(0), stats)
	}
}

// A stopped server's kernel still takes calls and connection requests. Callers
// must get their buffers back, and the server must not touch them once it wakes.
func TestStoppedServer(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s := oneDevice(t, strategy)
		s.plan.Deadline = shortDeadline
		server := s.spawnServer()
		client := s.call()
		for range *rounds {
			s.awaitHealth()
			server.signal(syscall.SIGSTOP)
			s.awaitExpiry()
			server.signal(syscall.SIGCONT)
		}
		s.awaitHealth()
		client.stop()
		server.stop()
	})
}

// A stopped client wakes past its deadlines, with replies waiting.
func TestStoppedClient(t *testing.T) {
	eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) {
		s := oneDevice(t, strategy)
		s.serve()
		bystander := s.call()
		s.plan.Deadline = shortDeadline
		client := s.spawnClient()
		for range *rounds {
			s.awaitCallsBeside(bystander)
			client.signal(syscall.SIGSTOP)
			time.Sleep(shortDeadline)
			s.awaitHealth()
			client.signal(syscall.SIGCONT)
		}
		s.wantUnharmed(bystander)
		bystander.stop()
		s.awaitHealth()
		client.stop()
	})
}
