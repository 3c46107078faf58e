package rdmanet_test

import (
	"context"
	"errors"
	"log"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func captureLog(t *testing.T) *strings.Builder {
	var text strings.Builder
	log.SetOutput(&text)
	t.Cleanup(func() { log.SetOutput(os.Stderr) })
	return &text
}

func TestAListenerRefusesBeyondItsLimits(t *testing.T) {
	for name, config := range map[string]rdmanet.Config{"MaxConnections": {MaxConnections: 2}, "MaxPinned": {MaxPinned: 512 << 10}} {
		simulate(t, func(t *testing.T, _ *sim.Kernel, d *rdmatest.Device) {
			logged := captureLog(t)
			config.Polling = uverbs.Sleep
			l := listen(t, d, &config)
			_, _ = dial(t, l, sleeping), dial(t, l, sleeping)
			for range 3 {
				wantOpError(t, errorOf(rdmanet.Dial(t.Context(), l.Addr().String(), sleeping)), "dial", syscall.ECONNREFUSED, rdmacm.ErrRefused)
			}
			if synctest.Wait(); strings.Count(logged.String(), name) != 1 {
				t.Errorf("the log is %q", logged)
			}
			must.OK(t, accept(t, l).Close())
			dial(t, l, sleeping)
		})
	}
}

func TestASlowHandshakeDelaysNoOtherAndEnds(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		logged := captureLog(t)
		l := listen(t, d, &rdmanet.Config{Polling: uverbs.Sleep, MaxConnections: 2, HandshakeTimeout: time.Second})
		var held atomic.Bool
		kernel.OnCMEvent(func(e sim.CMEvent) connectx.Fault {
			if e.Type == sim.ConnectResponse && !held.Swap(true) {
				return connectx.Drop
			}
			return connectx.NoFault
		})
		slow := background(func() error { return errorOf(rdmanet.Dial(t.Context(), l.Addr().String(), sleeping)) })
		synctest.Wait()
		start := time.Now()
		must.OK(t, transfer(dial(t, l, sleeping), accept(t, l), noise(1, 10)))
		if took := time.Since(start); took > 100*time.Millisecond {
			t.Errorf("the second took %v", took)
		}
		if slow() == nil {
			t.Error("the slow one connected")
		}
		if synctest.Wait(); !strings.Contains(logged.String(), "did not answer in time") {
			t.Errorf("the log is %q", logged)
		}
		dial(t, l, sleeping)
	})
}

func TestClosingAListener(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		client, server := dial(t, l, nil), accept(t, l)
		if client.RemoteAddr().String() != l.Addr().String() || client.LocalAddr().String() != server.RemoteAddr().String() {
			t.Errorf("%v is connected to %v, and %v to %v", client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
		}
		waiting := dial(t, l, nil)
		must.OK(t, l.Close())
		wantOpError(t, errorOf(l.Accept()), "accept", net.ErrClosed)
		wantOpError(t, l.Close(), "close", net.ErrClosed)
		wantOpError(t, errorOf(waiting.Read(make([]byte, 1))), "read", syscall.ECONNRESET)
		must.OK(t, transfer(client, server, noise(1, 10)))
		wantOpError(t, errorOf(rdmanet.Dial(must.Context(t), l.Addr().String(), nil)), "dial", syscall.ECONNREFUSED)
	})
}

func TestAnotherProtocolIsNamed(t *testing.T) {
	d := rdmatest.Simulated(t)
	logged := captureLog(t)
	server := must.Value(rpcrdma.Listen(t.Context(), d.Addr.String(), new(oncrpc.Mux), nil))
	serving := background(server.Serve)
	wantOpError(t, errorOf(rdmanet.Dial(t.Context(), server.Addr().String(), nil)), "dial", rdmanet.ErrProtocol)
	must.Match(t, errors.Join(server.Close(), serving()), oncrpc.ErrServerClosed)

	l := listen(t, d, nil)
	must.Match(t, errorOf(rpcrdma.Dial(t.Context(), l.Addr().String(), nil)), rdmacm.ErrRefused)
	if must.OK(t, l.Close()); !strings.Contains(logged.String(), "another protocol") {
		t.Errorf("the log is %q", logged)
	}
}

func TestErrorsOfDialling(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		address := listen(t, d, sleeping).Addr().String()
		for phrase, config := range map[string]rdmanet.Config{
			"MaxBuffer": {MaxBuffer: 1000}, "MaxPinned": {MaxPinned: 1000}, "MaxConnections": {MaxConnections: -1},
			"HandshakeTimeout": {HandshakeTimeout: -1}, "Spin": {Polling: 9}, "retry count": {CM: rdmacm.Config{Retries: 9}},
		} {
			must.Explain(t, errorOf(rdmanet.Dial(t.Context(), address, &config)), nil, phrase)
			must.Explain(t, errorOf(rdmanet.Listen(t.Context(), ":0", &config)), nil, phrase)
		}
		must.Explain(t, errorOf(new(rdmanet.Dialer).DialContext(t.Context(), "udp", address)), nil, "unknown network udp")
		must.Explain(t, errorOf(rdmanet.Dial(t.Context(), "192.0.2.1", nil)), nil, "dial rdma: 192.0.2.1: ", "HOST:PORT")

		d.LimitLockedMemory(t, 100<<10)
		wantOpError(t, errorOf(rdmanet.Dial(t.Context(), address, nil)), "dial", uverbs.ErrLockedMemory)
		d.LimitLockedMemory(t, rdmatest.Unlimited)

		kernel.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Drop })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := errorOf(rdmanet.Dial(ctx, address, nil)); !os.IsTimeout(err) {
			t.Errorf("%v is no timeout", err)
		}
	})
}
