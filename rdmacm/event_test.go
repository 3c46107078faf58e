package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// scene holds a connection in one state.
type scene struct {
	t              *testing.T
	ctx            context.Context
	spy            *spy
	l              *Listener
	client, server *side
	pending        []func() error // the calls that are under way
}

// stall starts a call, and returns the newest Conn once the call waits for the
// answer to a command, which the kernel never sees.
func (s *scene) stall(command uint32, start func() func() error) *Conn {
	reached := make(chan struct{})
	s.spy.intercept(func(issued uint32) (bool, error) {
		if issued != command {
			return false, nil
		}
		s.spy.hook = nil
		close(reached)
		return true, nil
	})
	s.pending = append(s.pending, start())
	<-reached
	h := s.l.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.endpoints[h.lastUID].(*Conn)
}

func (s *scene) dial() func() error { return s.client.dial(s.ctx, s.l.Addr().String(), nil) }

func (s *scene) request() *Conn {
	s.pending = append(s.pending, s.dial())
	must.OK(s.t, s.server.take(s.ctx, s.l))
	return s.server.Conn
}

func (s *scene) connect() *Conn {
	join(s.t, s.client, s.server, s.l, s.l.Addr().String(), nil)
	return s.client.Conn
}

var scenes = map[string]func(*scene) *Conn{
	"resolving the address": func(s *scene) *Conn { return s.stall(abi.RDMA_USER_CM_CMD_RESOLVE_IP, s.dial) },
	"resolving the route":   func(s *scene) *Conn { return s.stall(abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, s.dial) },
	"connecting":            func(s *scene) *Conn { return s.stall(abi.RDMA_USER_CM_CMD_CONNECT, s.dial) },
	"requested":             (*scene).request,
	"accepting": func(s *scene) *Conn {
		c := s.request()
		return s.stall(abi.RDMA_USER_CM_CMD_ACCEPT, func() func() error {
			return background(func() error { return c.Accept(s.ctx, Params{}) })
		})
	},
	"connected client": (*scene).connect,
	"connected server": func(s *scene) *Conn { s.connect(); return s.server.Conn },
	"disconnected":     func(s *scene) *Conn { c := s.connect(); must.OK(s.t, c.Disconnect()); return c },
	"closed":           func(s *scene) *Conn { c := s.connect(); must.OK(s.t, c.Close()); return c },
}

var fatalEvents = map[eventKind]error{
	addrError: syscall.ETIMEDOUT, routeError: ErrUnreachable, connectError: syscall.ETIMEDOUT, unreachable: ErrUnreachable,
	rejected: ErrRefused, disconnected: ErrDisconnected, deviceRemoval: uverbs.ErrDeviceRemoved, addrChange: ErrAddrChanged,
}

func TestEveryEventInEveryState(t *testing.T) {
	for name, stage := range scenes {
		for kind := range timewaitExit + 2 {
			t.Run(fmt.Sprintf("%s/%d", name, kind), func(t *testing.T) { testEvent(t, stage, kind) })
		}
	}
}

func testEvent(t *testing.T, stage func(*scene) *Conn, kind eventKind) {
	d := rdmatest.Simulated(t)
	ctx, cancel := context.WithCancel(must.Context(t))
	defer cancel()
	s := &scene{t: t, ctx: ctx, spy: newSpy(t), client: newSide(t, Params{}), server: newSide(t, Params{})}
	s.l = listenOn(t, anyPort(d.Addr), nil)
	c := stage(s)
	c.mu.Lock()
	id, before, awaited, earlier := c.id, c.state, c.awaited, context.Cause(c.Context())
	c.mu.Unlock()

	const noSuchID = 1 << 30
	for range 2 {
		c.hub.dispatch(&event{kind: kind, uid: c.uid, id: noSuchID, status: -int32(syscall.ETIMEDOUT)})
	}
	switch cause := context.Cause(c.Context()); {
	case earlier != nil:
		must.Explain(t, cause, earlier)
	case fatalEvents[kind] != nil:
		wantEnd(t, c, fatalEvents[kind]) // a dial ends it once it has no other address
	case kind != awaited && cause != nil:
		t.Errorf("the event ended the connection: %v", cause)
	}

	cancel()
	for _, wait := range s.pending {
		if err := wait(); err == nil && kind != awaited {
			t.Error("a call succeeded without its answer")
		}
	}
	must.OK(t, errors.Join(c.Disconnect(), c.Close(), c.Close()))
	destroys, disconnects := s.spy.count(abi.RDMA_USER_CM_CMD_DESTROY_ID, id), s.spy.count(abi.RDMA_USER_CM_CMD_DISCONNECT, id)
	if destroys != 1 || disconnects > 1 || before >= answered && disconnects == 0 {
		t.Errorf("the identifier was disconnected %d times, and destroyed %d times", disconnects, destroys)
	}
	if before == accepted && s.spy.count(abi.RDMA_USER_CM_CMD_REJECT, id) > 0 {
		t.Error("a request was rejected after it was accepted, which makes Close wait")
	}
}

// The kernel gives a new connection the number of an old one.
func TestLateEventMissesTheNextConnection(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, anyPort(d.Addr), nil)
		client, server := connectTo(t, l)
		late := []*event{{kind: disconnected, uid: client.uid}, {kind: disconnected, uid: server.uid}}
		must.OK(t, errors.Join(client.close(), server.close()))
		client, server = connectTo(t, l)
		for _, e := range late {
			for _, e.id = range []uint32{client.id.number, server.id.number} {
				l.hub.dispatch(e)
			}
		}
		must.OK(t, errors.Join(client.Context().Err(), server.Context().Err()))
		wantDelivery(t, client, server)
	})
}

func TestListenerFollowsItsAddress(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		spy := newSpy(t)
		l := listenOn(t, anyPort(d.Addr), nil)
		old := *l.id
		l.hub.dispatch(&event{kind: addrChange, uid: l.uid})
		if spy.count(abi.RDMA_USER_CM_CMD_DESTROY_ID, old) != 1 {
			t.Error("the listener kept its old identifier")
		}
		client, server := connectTo(t, l)
		wantDelivery(t, client, server)
	})
}

func TestFullBacklogRefuses(t *testing.T) {
	d := rdmatest.Simulated(t)
	l := listenOn(t, anyPort(d.Addr), nil)
	for range backlog {
		l.requests <- nil
	}
	err := newSide(t, Params{}).dial(must.Context(t), l.Addr().String(), nil)()
	for range backlog {
		<-l.requests
	}
	must.Explain(t, err, ErrRefused)
	connectTo(t, l)
}

func TestLostChannelEndsEverything(t *testing.T) {
	d := rdmatest.Simulated(t)
	l := listenOn(t, anyPort(d.Addr), nil)
	client, server := connectTo(t, l)
	must.OK(t, l.hub.channel.file.SetReadDeadline(time.Unix(1, 0)))
	wantEnd(t, client.Conn, os.ErrDeadlineExceeded, "reading connection events")
	wantEnd(t, server.Conn, os.ErrDeadlineExceeded)
	_, err := l.Accept(must.Context(t))
	must.Explain(t, err, os.ErrDeadlineExceeded)
	connectTo(t, listenOn(t, anyPort(d.Addr), nil))
}
