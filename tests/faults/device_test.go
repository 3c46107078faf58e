//go:build linux

package faults

import (
	"errors"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// The kernel cannot take an rxe device from its users, so deleting one waits
// until we have noticed and closed it.
func TestDeletedDevice(t *testing.T) {
	for _, order := range []stage.Order{stage.UverbsFirst, stage.CMFirst} {
		t.Run(string(order)+" first", func(t *testing.T) {
			if rdmatest.Guest(t); order != stage.UverbsFirst {
				stage.ReloadModules(t, order)
			}
			eachStrategy(t, deleteEachEnd)
		})
	}
}

func deleteEachEnd(t *testing.T, strategy frwr.Strategy) {
	near, far := rdmatest.Veth(t)
	s := newScene(t, near, far, strategy)
	// A listener on one address ends with its device. One on all of them lives on.
	bound := strategy == frwr.PerCall
	if !bound {
		s.plan.Listen = everyAddress
	}
	server, client := s.serve(), s.call()
	for range *rounds {
		s.deleteUnder(near, &client.endings)
		must.OK(t, stage.Add(near))

		s.deleteUnder(far, &server.endings)
		must.OK(t, stage.Add(far))
		if bound {
			s.await("Serve to return", func() bool { return len(server.served) > 0 })
			if err := <-server.served; !errors.Is(err, uverbs.ErrDeviceRemoved) {
				t.Errorf("Serve returned %v", err)
			}
			s.finish("the server's Close", server.Close)
			server = s.serve()
		}
	}
	s.awaitHealth()
	client.stop()
	s.wantNoExpiry()
}

func (s *scene) deleteUnder(d *rdmatest.Device, user *endings) {
	s.Helper()
	s.awaitHealth()
	before := user.count()
	s.finish("the deletion of "+d.Name, func() error { return stage.Delete(d) })
	s.await("the connection's end", func() bool { return user.count() > before })
	if causes := errors.Join(user.since(before)...); !errors.Is(causes, uverbs.ErrDeviceRemoved) {
		s.Errorf("%s was deleted, and its connection ended with: %v", d.Name, causes)
	}
}
