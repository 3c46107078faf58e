//go:build linux

package faults

import (
	"errors"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// mishap is something that befalls a ConnectX with both ends of a connection on it.
type mishap struct {
	// end is nil for a mishap that is over at once.
	begin, end func(*rdmatest.Device, testing.TB)
	// cause is what the client's connection must end with, if the mishap has only one.
	cause error
	// silent is set if neither end is told.
	silent bool
}

func (m mishap) strike(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
	s := newScene(t, d, d, strategy)
	s.plan.Listen, s.plan.Deadline = everyAddress, shortDeadline
	server, client := s.serve(), s.call()
	for range *rounds {
		s.awaitHealth()
		before := client.count()
		if m.silent {
			server.whileBusy(func() { m.begin(d, t) })
		} else {
			m.begin(d, t)
		}
		s.await("the connection's end", func() bool { return client.count() > before })
		if causes := errors.Join(client.since(before)...); m.cause != nil && !errors.Is(causes, m.cause) {
			t.Errorf("the connection ended with: %v", causes)
		}
		if m.end != nil {
			before := s.journal.expired.Load()
			s.await("a call to expire", func() bool { return s.journal.expired.Load() > before })
			m.end(d, t)
		}
	}
	s.wantFullRecovery(server, client)
}

func (m mishap) onTheCard(t *testing.T) {
	t.Run("mlx5", func(t *testing.T) {
		eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) { m.strike(t, rdmatest.MLX5(t), strategy) })
	})
}

func (m mishap) onBothAdapters(t *testing.T) {
	t.Run("sim", func(t *testing.T) {
		eachStrategy(t, func(t *testing.T, strategy frwr.Strategy) { m.strike(t, rdmatest.Simulated(t), strategy) })
	})
	m.onTheCard(t)
}

func TestAdapterBreaksItsConnections(t *testing.T) {
	mishap{begin: (*rdmatest.Device).BreakConnections}.onBothAdapters(t)
}

func TestAdapterLosesItsLink(t *testing.T) {
	mishap{begin: (*rdmatest.Device).LinkDown, end: (*rdmatest.Device).LinkUp, silent: true}.onBothAdapters(t)
}

// On the card, this unbinds the driver.
func TestAdapterIsRemoved(t *testing.T) {
	mishap{begin: (*rdmatest.Device).Remove, end: (*rdmatest.Device).Restore, cause: uverbs.ErrDeviceRemoved}.onBothAdapters(t)
}

func TestCardDies(t *testing.T) {
	mishap{
		begin: func(_ *rdmatest.Device, t testing.TB) { stage.KillCard(t) },
		end:   func(_ *rdmatest.Device, t testing.TB) { stage.ReviveCard(t) },
		cause: uverbs.ErrDeviceRemoved,
	}.onTheCard(t)
}
