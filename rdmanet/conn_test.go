package rdmanet_test

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// sleeping lets the time of a bubble pass.
var sleeping = &rdmanet.Config{Polling: uverbs.Sleep}

// simulate runs a test on a clock of its own.
func simulate(t *testing.T, test func(*testing.T, *sim.Kernel, *rdmatest.Device)) {
	synctest.Test(t, func(t *testing.T) {
		kernel, d := simtest.Use(t, nil)
		test(t, kernel, d)
	})
}

func wantOpError(t *testing.T, err error, op string, causes ...error) {
	t.Helper()
	must.Match(t, err, causes...)
	if e, ok := err.(*net.OpError); !ok || e.Op != op || e.Net != "rdma" { //nolint:errorlint // users assert it so
		t.Errorf("%#v is no OpError of %s", err, op)
	}
}

// fill writes until the peer's buffer is full, and returns what went.
func fill(t *testing.T, c net.Conn) []byte {
	t.Helper()
	data := noise(7, 4<<20)
	must.OK(t, c.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
	n, err := c.Write(data)
	wantOpError(t, err, "write", os.ErrDeadlineExceeded)
	must.OK(t, c.SetWriteDeadline(time.Time{}))
	return data[:n]
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := pair(t, d, nil)
		must.OK(t, errors.Join(errorOf(client.Write([]byte("last"))), client.CloseWrite(), client.CloseWrite()))
		wantOpError(t, errorOf(client.Write([]byte("more"))), "write", syscall.EPIPE)
		if got := must.Value(io.ReadAll(server)); string(got) != "last" {
			t.Errorf("%q arrived", got)
		}
		must.OK(t, transfer(server, client, noise(1, 3<<20)))
		must.OK(t, server.Close())
		must.Match(t, errorOf(client.Read(make([]byte, 1))), io.EOF)
		must.OK(t, client.Close())
	})
}

func TestCloseDeliversToAPeerThatDoesNotRead(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := pair(t, d, nil)
		sent := fill(t, client)
		reading := background(func() error { return errorOf(client.Read(make([]byte, 1))) })
		writing := background(func() error { return errorOf(client.Write([]byte("no room"))) })
		must.OK(t, client.Close())
		wantOpError(t, reading(), "read", net.ErrClosed)
		wantOpError(t, writing(), "write", net.ErrClosed)
		wantOpError(t, client.Close(), "close", net.ErrClosed)
		wantOpError(t, client.SetDeadline(time.Now()), "set", net.ErrClosed)

		must.OK(t, expect(server, sent))
		must.Match(t, errorOf(server.Read(make([]byte, 1))), io.EOF)
		wantOpError(t, errorOf(server.Write([]byte("late"))), "write", syscall.EPIPE)
		must.OK(t, server.Close())
	})
}

func TestAReaderThatStopsHoldsUpOnlyItsWriter(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		client, server := dial(t, l, nil), accept(t, l)
		sent, more := fill(t, client), noise(1, 100_000)
		writing := background(func() error { return errorOf(client.Write(more)) })
		must.OK(t, transfer(server, client, noise(2, 1<<20)))
		must.OK(t, transfer(dial(t, l, nil), accept(t, l), noise(3, 1<<20)))
		must.OK(t, errors.Join(expect(server, append(sent, more...)), writing()))
	})
}

func TestTinyWritesNeedNoReader(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		client, server := pair(t, d, nil)
		data := noise(1, 20_000)
		must.OK(t, client.SetDeadline(time.Now().Add(must.Timeout)))
		for i := range data {
			must.OK(t, errorOf(client.Write(data[i:i+1])))
		}
		must.OK(t, expect(server, data))
	})
}

func TestSmallWritesAreJoinedAndGoOutByThemselves(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		client, server := pair(t, d, sleeping)
		messages := 0
		kernel.OnWork(func(w connectx.Work) connectx.Fault {
			if w.Op == connectx.OpWrite {
				messages++
			}
			return connectx.NoFault
		})
		kernel.Pause()
		data := noise(1, 10_000)
		for i := 0; i < len(data); i += 10 {
			must.OK(t, errorOf(client.Write(data[i:i+10])))
		}
		kernel.Resume()
		start := time.Now()
		must.OK(t, expect(server, data))
		if took := time.Since(start); messages > 20 || took > time.Millisecond {
			t.Errorf("1,000 writes took %d messages and %v", messages, took)
		}
	})
}

func TestACutStreamGivesItsDataAndNoEOF(t *testing.T) {
	for name, cut := range map[string]func(*rdmatest.Device, testing.TB){"broken": (*rdmatest.Device).BreakConnections, "removed": (*rdmatest.Device).Remove} {
		t.Run(name, func(t *testing.T) {
			stage.OnConnectX(t, func(t *testing.T, d *rdmatest.Device) {
				l := listen(t, d, nil)
				client, server := dial(t, l, nil), accept(t, l)
				must.OK(t, l.Close())
				must.OK(t, errorOf(client.Write([]byte("so far"))))
				must.OK(t, expect(server, []byte("so")))
				cut(d, t)
				must.OK(t, expect(server, []byte(" far")))
				wantOpError(t, errorOf(server.Read(make([]byte, 1))), "read", syscall.ECONNRESET)
				wantOpError(t, errorOf(client.Write(make([]byte, 1<<20))), "write", syscall.ECONNRESET)
				must.OK(t, errors.Join(client.Close(), server.Close()))
			})
		})
	}
}

func TestCloseTellsOfDataThatWasLost(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		client, server := pair(t, d, sleeping)
		kernel.Inject(connectx.Hold, connectx.Match{Op: connectx.OpWrite})
		must.OK(t, errorOf(client.Write([]byte("lost"))))
		time.AfterFunc(time.Second, kernel.FailConnections)
		wantOpError(t, client.Close(), "close", syscall.ECONNRESET)
		wantOpError(t, errorOf(server.Read(make([]byte, 1))), "read", syscall.ECONNRESET)
	})
}

func TestKeepAliveFindsADeadPeerAndSparesAQuietOne(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		client, server := pair(t, d, sleeping)
		time.Sleep(2 * time.Hour)
		must.OK(t, transfer(client, server, noise(1, 10)))

		kernel.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Drop })
		kernel.Break(kernel.QPs()[0].Num)
		must.OK(t, errors.Join(client.SetDeadline(time.Now().Add(61*time.Second)), server.SetDeadline(time.Now().Add(61*time.Second))))
		for _, c := range []net.Conn{client, server} {
			wantOpError(t, errorOf(c.Read(make([]byte, 1))), "read", syscall.ECONNRESET, uverbs.StatusRetryExceeded)
		}
	})
}

func TestAnIdleConnectionOnlyProbes(t *testing.T) {
	simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
		l := listen(t, d, sleeping)
		_, _ = dial(t, l, &rdmanet.Config{Polling: uverbs.Sleep, KeepAlive: -1}), accept(t, l)
		time.Sleep(time.Second)
		before := d.Counts(t)
		time.Sleep(time.Hour)
		var doorbells, interrupts uint64
		for qp, after := range d.Counts(t) {
			doorbells += after.Doorbells - before[qp].Doorbells
			interrupts += after.Interrupts - before[qp].Interrupts
		}
		if doorbells != 119 || interrupts > 15 {
			t.Errorf("an hour took %d doorbells and %d interrupts", doorbells, interrupts)
		}
	})
}

func TestBuffersGrowWithinTheirLimitsAndShrinkAgain(t *testing.T) {
	for _, c := range []struct {
		config rdmanet.Config
		growth int64 // of the client's sending and the server's receiving
	}{
		{rdmanet.Config{}, 2 << 20},
		{rdmanet.Config{MaxBuffer: 200 << 10}, 400 << 10},
		{rdmanet.Config{MaxPinned: 1 << 20}, 1<<20 + 256<<10},
		{rdmanet.Config{MaxBuffer: 64 << 10}, 0},
	} {
		simulate(t, func(t *testing.T, kernel *sim.Kernel, d *rdmatest.Device) {
			d.LimitLockedMemory(t, rdmatest.Unlimited)
			c.config.Polling = uverbs.Sleep
			client, server := pair(t, d, &c.config)
			first := kernel.Ledger().Pinned()
			if first > 2*192<<10 {
				t.Errorf("two ends pin %d bytes", first)
			}
			must.OK(t, transfer(client, server, noise(1, 8<<20)))
			if growth := kernel.Ledger().Pinned() - first; growth != c.growth {
				t.Errorf("with %+v they grew by %d bytes", c.config, growth)
			}
			for range 100 {
				time.Sleep(time.Second)
				must.OK(t, transfer(client, server, noise(2, 20_000)))
			}
			if growth := kernel.Ledger().Pinned() - first; growth != 0 {
				t.Errorf("with %+v a slow stream keeps %d bytes more", c.config, growth)
			}
		})
	}
}

func TestSixteenConnectionsFitInTheUsualLimit(t *testing.T) {
	const limit = 8 << 20
	test := func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		var busy []func() error
		for i := range byte(16) {
			client, server := dial(t, l, nil), accept(t, l)
			must.OK(t, transfer(client, server, noise(i, 1<<20))) // early ones may grow, and later ones must still fit
			busy = append(busy, func() error { return transfer(server, client, noise(i, 500_000)) })
		}
		for i := range busy {
			busy[i] = background(busy[i])
		}
		for _, wait := range busy {
			must.OK(t, wait())
		}
	}
	t.Run("sim", func(t *testing.T) {
		d := rdmatest.Simulated(t)
		d.LimitLockedMemory(t, limit)
		test(t, d)
	})
	t.Run("real", func(t *testing.T) { rdmatest.Unprivileged(t, limit, test) })
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	if sys.RaceEnabled {
		t.Skip("the race detector allocates")
	}
	client, server := pair(t, rdmatest.Simulated(t), nil)
	echoing := background(func() error { return errorOf(io.Copy(server, server)) })
	for _, size := range []int{1, 3000, 30_000} {
		data := make([]byte, size)
		round := func() {
			must.OK(t, client.SetDeadline(time.Now().Add(must.Timeout)))
			must.OK(t, errorOf(client.Write(data)))
			must.OK(t, errorOf(io.ReadFull(client, data)))
		}
		if allocations := testing.AllocsPerRun(5000, round); allocations != 0 {
			t.Errorf("a round trip of %d bytes allocates %v times", size, allocations)
		}
	}
	must.OK(t, errors.Join(client.CloseWrite(), echoing()))
}
