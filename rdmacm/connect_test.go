package rdmacm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// The listener has no address, so only the route can have picked the GID.
func TestPathFollowsTheRoute(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, ":0", nil)
		for _, ip := range []netip.Addr{d.Addr, d.Addr6} {
			if !ip.IsValid() {
				continue
			}
			client, server := newSide(t, Params{}), newSide(t, Params{})
			address := netip.AddrPortFrom(ip, l.Addr().Port())
			join(t, client, server, l, address.String(), nil)
			if client.RemoteAddr() != address || server.LocalAddr() != address || server.RemoteAddr() != client.LocalAddr() {
				t.Errorf("the client is %v to %v, and the server %v to %v", client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
			}
			if client.Device() != server.Device() {
				t.Error("the device was opened twice")
			}
			gid, err := client.Device().GIDFor(ip)
			must.OK(t, err)
			if gid.Type != uverbs.GIDInfiniBand && gid.Addr != ip {
				t.Errorf("the GID for %v is %v", ip, gid.Addr)
			}
			for _, s := range []*side{client, server} {
				attr := s.attr(t)
				if want := (Path{Device: d.Name, Port: 1, GID: gid.Addr, MTU: attr.PathMTU}); s.Path() != want || attr.Path.GIDIndex != gid.Index {
					t.Errorf("the path is %+v with GID index %d; want %+v and %d", s.Path(), attr.Path.GIDIndex, want, gid.Index)
				}
			}
			wantDelivery(t, client, server)
			wantDelivery(t, server, client)
		}
	})
}

func TestPrivateData(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, anyPort(d.Addr), nil)
		client := newSide(t, Params{PrivateData: bytes.Repeat([]byte("c"), MaxDialData)})
		server := newSide(t, Params{PrivateData: bytes.Repeat([]byte("s"), MaxAcceptData)})
		join(t, client, server, l, l.Addr().String(), nil)
		if !bytes.Equal(server.Peer().PrivateData, client.params.PrivateData) || !bytes.Equal(client.Peer().PrivateData, server.params.PrivateData) {
			t.Errorf("the server got %q, and the client %q", server.Peer().PrivateData, client.Peer().PrivateData)
		}

		ctx := must.Context(t)
		must.Explain(t, newSide(t, Params{PrivateData: make([]byte, MaxDialData+1)}).dial(ctx, l.Addr().String(), nil)(), nil, "at most 56")

		dialled, refuser := newSide(t, Params{}).dial(ctx, l.Addr().String(), nil), newSide(t, Params{})
		must.OK(t, refuser.take(ctx, l))
		must.Explain(t, refuser.Accept(ctx, Params{PrivateData: make([]byte, MaxAcceptData+1)}), nil, "at most 196")
		must.Explain(t, refuser.Reject(make([]byte, MaxRejectData+1)), nil, "at most 148")
		why := bytes.Repeat([]byte("r"), MaxRejectData)
		must.OK(t, refuser.Reject(why))
		err := dialled()
		must.Explain(t, err, ErrRefused, "the peer's program")
		if refusal, _ := errors.AsType[*RejectError](err); !bytes.Equal(refusal.PrivateData, why) {
			t.Errorf("the refusal carries %q", refusal.PrivateData)
		}
	})
}

func TestBothQueuePairsHoldTheAgreedDepths(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, anyPort(d.Addr), nil)
		const most = -2
		for _, test := range []struct {
			client, server           Params
			clientReads, serverReads int
		}{
			{Params{}, Params{}, most, most},
			{Params{ResponderResources: 1}, Params{}, most, 1},
			{Params{ResponderResources: 7, InitiatorDepth: 1000}, Params{ResponderResources: 3, InitiatorDepth: 8}, 2, 4},
			{Params{InitiatorDepth: NoReads}, Params{InitiatorDepth: 2}, 0, 2},
			{Params{}, Params{ResponderResources: NoReads}, 0, most},
		} {
			client, server := newSide(t, test.client), newSide(t, test.server)
			join(t, client, server, l, l.Addr().String(), nil)
			for _, way := range []struct {
				reader, owner *side
				depth         int
			}{{client, server, test.clientReads}, {server, client, test.serverReads}} {
				if way.depth == most {
					way.depth = int(client.deviceLimit().initiator)
				}
				// mlx5 keeps a depth as its logarithm, and so reports none as one.
				issues, serves := way.reader.attr(t).InitiatorDepth, way.owner.attr(t).ResponderResources
				if max(issues, 1) != max(way.depth, 1) || max(serves, 1) != max(way.depth, 1) {
					t.Fatalf("%+v: one side issues %d Reads and the other serves %d; want %d", test, issues, serves, way.depth)
				}
				if way.depth > 0 {
					wantNineReads(t, way.reader, way.owner)
				}
			}
			if got := client.Peer().InitiatorDepth; test.clientReads != most && got != test.clientReads {
				t.Errorf("%+v: the client was told that it may issue %d Reads", test, got)
			}
		}
	})
}

func wantNineReads(t *testing.T, reader, owner *side) {
	t.Helper()
	var reads []uverbs.SendWR
	for i := 1; i <= 9; i++ {
		clear(reader.bytes(i))
		copy(owner.bytes(i), fmt.Sprint("segment ", i))
		reads = append(reads, uverbs.SendWR{Op: uverbs.OpRead, SGEs: reader.message(i), RemoteAddr: owner.message(i)[0].Addr, RKey: owner.mr.RKey()})
	}
	_, err := reader.qp.PostSend(reads)
	must.OK(t, err)
	for range reads {
		reader.succeeds(t)
	}
	if !bytes.Equal(reader.mr.Bytes(), owner.mr.Bytes()) {
		t.Error("the Reads fetched other bytes")
	}
}

func TestConfigReachesTheQueuePair(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, anyPort(d.Addr), nil)
		client, server := newSide(t, Params{}), newSide(t, Params{})
		config := &Config{Source: d.Addr, TOS: 104, AckTimeout: 100 * time.Millisecond, Retries: 3, RNRRetries: NoRetries, RNRDelay: 2 * time.Millisecond}
		join(t, client, server, l, l.Addr().String(), config)
		// Within one InfiniBand subnet a path has no routing header, and so no class.
		hasClass := func(path uverbs.AHAttr) bool { return path.TrafficClass == 104 || path.LID != 0 }
		if a := client.attr(t); !hasClass(a.Path) || a.Timeout != 15 || a.Retries != 3 || a.RNRRetries != 0 || a.MinRNRTimer != 16 {
			t.Errorf("the client's queue pair has %+v", a)
		}
		// The server keeps its own finite retries, whatever the client asked.
		if a := server.attr(t); !hasClass(a.Path) || a.Retries != maxRetries || a.RNRRetries != maxRetries || a.MinRNRTimer != 29 {
			t.Errorf("the server's queue pair has %+v", a)
		}
	})
}

func TestMissingReceiveFailsTheSend(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := connectTo(t, listenOn(t, anyPort(d.Addr), nil))
		wantDelivery(t, client, server)
		client.post(t, uverbs.SendWR{Op: uverbs.OpSend, SGEs: client.message(1)})
		if got := client.next(t).Status; got != uverbs.StatusRNRRetryExceeded {
			t.Errorf("the Send ended with %v", got)
		}
	})
}

func TestDisconnectReachesBothSides(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listenOn(t, anyPort(d.Addr), nil)
		for _, serverLeaves := range []bool{false, true} {
			leaver, other := connectTo(t, l)
			if serverLeaves {
				leaver, other = other, leaver
			}
			again := background(leaver.Disconnect)
			must.OK(t, errors.Join(leaver.Disconnect(), again()))
			wantEnd(t, leaver.Conn, ErrDisconnected, "by this side")
			wantEnd(t, other.Conn, ErrDisconnected, "by the peer", other.RemoteAddr().String(), d.Name)
			for _, s := range []*side{leaver, other} {
				if got := s.next(t).Status; got != uverbs.StatusFlushed {
					t.Errorf("the receive ended with %v", got)
				}
			}
		}
	})
}

func TestClosingTheListener(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, l := must.Context(t), listenOn(t, anyPort(d.Addr), nil)
		client, server := connectTo(t, l)
		dialled := newSide(t, Params{}).dial(ctx, l.Addr().String(), nil)
		request := <-l.requests
		l.requests <- request
		must.OK(t, l.Close())
		must.Explain(t, dialled(), ErrRefused)
		_, err := l.Accept(ctx)
		must.Explain(t, err, uverbs.ErrClosed)
		wantDelivery(t, client, server)

		successor := listenOn(t, l.Addr().String(), nil)
		waiting := background(func() error { _, err := successor.Accept(ctx); return err })
		must.OK(t, successor.Close())
		must.Explain(t, waiting(), uverbs.ErrClosed)
	})
}

func TestCancelledDialIsWithdrawn(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l, server := listenOn(t, anyPort(d.Addr), nil), newSide(t, Params{})
		ctx, cancel := context.WithCancel(must.Context(t))
		defer cancel()
		dialled := newSide(t, Params{}).dial(ctx, l.Addr().String(), nil)
		must.OK(t, server.take(ctx, l))
		cancel()
		must.Explain(t, dialled(), context.Canceled)
		must.Explain(t, server.Accept(must.Context(t), Params{}), ErrDisconnected, "gave up")
		wantEnd(t, server.Conn, nil)
	})
}

func TestManyConnectionsAtOnce(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, l := must.Context(t), listenOn(t, anyPort(d.Addr), nil)
		var waits []func() error
		for range 32 {
			client, server := newSide(t, Params{}), newSide(t, Params{})
			waits = append(waits, client.dial(ctx, l.Addr().String(), nil), background(func() error { return server.serve(ctx, l) }))
		}
		var err error
		for _, wait := range waits {
			err = errors.Join(err, wait())
		}
		must.OK(t, err)
	})
}

func BenchmarkConnect(b *testing.B) {
	l := listenOn(b, anyPort(rdmatest.Real(b).Addr), nil)
	for b.Loop() {
		var client, server side
		join(b, &client, &server, l, l.Addr().String(), nil)
		must.OK(b, errors.Join(client.close(), server.close()))
	}
}
