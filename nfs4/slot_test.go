package nfs4_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The second copy is never sent, but the server has seen the first, and would
// answer the slot's next call from its cache.
func TestTheSlotOfACallThatCouldNotBeResent(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("a"), nfstest.File("").Named("b"))
	serve := func(tcp *oncrpc.TCPServer, address string) string {
		listener := must.Value(new(net.ListenConfig).Listen(t.Context(), "tcp", address))
		go func() { _ = tcp.Serve(listener) }()
		t.Cleanup(func() { must.OK(t, tcp.Close()) })
		return listener.Addr().String()
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	first := &oncrpc.TCPServer{Handler: server}
	server.Slots, server.After = 1, at(nfstest.Remove, 1, func() {
		_ = first.Close()
		time.AfterFunc(100*time.Millisecond, cancel)
	})
	address := serve(first, "127.0.0.1:0")
	files := dial(t, address, &nfs4.Config{TCP: true}).FS(t.Context())
	must.Match(t, files.WithContext(ctx).Remove("a"), oncrpc.ErrOutcomeUnknown)

	serve(&oncrpc.TCPServer{Handler: server}, address)
	must.OK(t, files.Remove("b"))
	wantFiles(t, server, map[string]string{})
}

func TestACallIsNotResentAfterERRCHUNK(t *testing.T) {
	files := nfstest.New()
	server := serveRDMA(t, files, &rpcrdma.ServerConfig{MaxMessage: 4096})
	must.Match(t, dial(t, server.Addr().String(), nil).FS(t.Context()).WriteFile("file", noise(8192), 0o644), rpcrdma.ErrChunk)
	if n := server.Stats().ErrorsSent; n != 1 {
		t.Errorf("the server refused the call %d times", n)
	}
}

// changes are calls that would undo a later write if they ran after it.
var changes = map[uint32]func(*nfs4.File) error{
	nfstest.Write:   func(f *nfs4.File) error { _, err := f.WriteAt([]byte("old"), 0); return err },
	nfstest.SetAttr: func(f *nfs4.File) error { return f.Truncate(0) },
}

func TestASlowCallNeverLandsOnALaterOne(t *testing.T) {
	for op, change := range changes {
		for _, busy := range []uint32{nfstest.Delay, nfstest.Misordered} {
			for _, cancelled := range []bool{false, true} {
				server, landed := nfstest.New(nfstest.File("").Named("file")), make(chan struct{})
				ctx, cancel := context.WithCancel(t.Context())
				server.BusyStatus, server.After = busy, at(op, 1, func() { close(landed) })
				server.Before = func(got uint32, n int) uint32 {
					if got == op && n == 1 {
						map[bool]func(){false: server.Drop, true: cancel}[cancelled]()
						time.Sleep(100 * time.Millisecond)
					}
					return 0
				}
				files := connect(t, server)
				first, second := must.Value(files.WithContext(ctx).OpenFile("file", os.O_RDWR, 0)), must.Value(files.OpenFile("file", os.O_RDWR, 0))
				if err := change(first); (err != nil) != cancelled {
					t.Fatalf("operation %d: %v", op, err)
				}
				must.Value(second.WriteAt([]byte("new"), 0))
				must.OK(t, second.Close())
				<-landed
				if got := must.Value(files.ReadFile("file")); string(got) != "new" {
					t.Errorf("operation %d, status %d, cancelled %v: the file holds %q", op, busy, cancelled, got)
				}
				cancel()
			}
		}
	}
}

func TestACallInDoubtHoldsUpOnlyItsOwnFile(t *testing.T) {
	server, release := nfstest.New(nfstest.File("").Named("slow"), nfstest.File("").Named("gone")), make(chan struct{})
	defer close(release)
	cancels := make(chan func(), 1)
	server.Before = func(op uint32, n int) uint32 {
		if n == 1 && (op == nfstest.Write || op == nfstest.Remove) {
			(<-cancels)()
			<-release
		}
		return 0
	}
	files := connect(t, server)
	cancelled := func() *nfs4.FS {
		ctx, cancel := context.WithCancel(t.Context())
		cancels <- cancel
		return files.WithContext(ctx)
	}
	must.Match(t, changes[nfstest.Write](must.Value(cancelled().OpenFile("slow", os.O_RDWR, 0))), oncrpc.ErrOutcomeUnknown)
	must.Match(t, cancelled().Remove("gone"), oncrpc.ErrOutcomeUnknown)
	must.OK(t, files.WriteFile("other", noise(3*testBlock), 0o644))
	must.Value(files.ReadFile("slow"))

	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := files.WithContext(brief).Stat("GONE")
	must.Match(t, err, context.DeadlineExceeded)
}

func TestFewSlotsAreEnough(t *testing.T) {
	for slots := uint32(1); slots <= 4; slots++ {
		server := nfstest.New(nfstest.File(string(noise(32 * testBlock))).Named("file"))
		server.Slots = slots
		files := connect(t, server)
		var running sync.WaitGroup
		for i := range 3 {
			running.Go(func() {
				for range 10 { // the reader calls the same client while it has blocks in flight
					out := must.Value(files.Create(fmt.Sprint(i)))
					if err := errors.Join(files.Get("file", out), out.Close()); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
	}
}

func TestCloseAndTimeoutEndTheWaitForASlot(t *testing.T) {
	for want, timeout := range map[error]time.Duration{nfs4.ErrClosed: 0, os.ErrDeadlineExceeded: 300 * time.Millisecond} {
		server, release := nfstest.New(), make(chan struct{})
		server.Slots, server.Before = 1, func(op uint32, _ int) uint32 {
			if op == nfstest.Lookup || op == nfstest.Null {
				<-release
			}
			return 0
		}
		client, ended := dial(t, server.Listen(t), &nfs4.Config{TCP: true, Timeout: timeout}), make(chan error)
		for range 5 {
			go func() {
				_, err := client.FS(t.Context()).Stat("file")
				ended <- err
			}()
		}
		if must.Eventually(t, "a call has the slot", func() bool { return server.Count(nfstest.Lookup) == 1 }); timeout == 0 {
			must.OK(t, client.Close())
		}
		for range 5 {
			must.Match(t, <-ended, want)
		}
		close(release)
	}
}

func TestTheServersWishForSlotsIsFollowed(t *testing.T) {
	var running, most atomic.Int32
	server := nfstest.New(nfstest.File(string(noise(40 * testBlock))).Named("file"))
	server.Before = func(op uint32, _ int) uint32 {
		if op == nfstest.Read {
			most.Store(max(most.Load(), running.Add(1)))
			time.Sleep(time.Millisecond)
			running.Add(-1)
		}
		return 0
	}
	files := connect(t, server)
	for _, wanted := range []int32{1, 3} {
		server.WantSlots(uint32(wanted), false)
		most.Store(0)
		if must.OK(t, files.Get("file", io.Discard)); most.Load() > wanted || most.Load() < min(wanted, 2) {
			t.Errorf("%d calls ran at once, where the server wants %d", most.Load(), wanted)
		}
	}
}

// The scripted server gives a confirmed client no usable sequence number.
func TestANewSessionOfAConfirmedClient(t *testing.T) {
	server := nfstest.New()
	server.Before = refuse(nfstest.Sequence, 3, 3, nfstest.BadSession)
	must.Value(connect(t, server).Stat("."))
	if sessions := server.Count(nfstest.CreateSession); sessions != 2 || server.Held() != 2 {
		t.Errorf("%d sessions were asked for, and the server holds %d things", sessions, server.Held())
	}
}

// A server without RFC 8797 has thresholds of 1 KiB.
func TestNoReadOffersAReplyChunk(t *testing.T) {
	path, tree := "file", nfstest.File("data").Named("file")
	scripted := nfstest.New()
	for range 50 {
		path, tree = "d/"+path, nfstest.Dir(nfstest.File("data").Named("file"), tree).Named("d")
	}
	scripted.Root, scripted.MaxOps = nfstest.Dir(tree), 64
	server := serveRDMA(t, scripted, &rpcrdma.ServerConfig{InlineSize: 1024})
	var lastWrite, both atomic.Uint32
	files := dial(t, server.Addr().String(), &nfs4.Config{RDMA: rpcrdma.ClientConfig{Trace: func(e rpcrdma.Event) {
		if e.Kind == rpcrdma.WriteChunk {
			lastWrite.Store(e.XID)
		} else if e.Kind == rpcrdma.ReplyChunk && e.XID == lastWrite.Load() {
			both.Add(1)
		}
	}}}).FS(t.Context())
	for ; path != "file"; path = path[len("d/"):] {
		if got := must.Value(files.ReadFile(path)); string(got) != "data" || both.Load() > 0 || lastWrite.Load() == 0 {
			t.Fatalf("%s holds %q, and %d calls had both chunks", path, got, both.Load())
		}
	}
}

func TestSlowCallsInEverySlotAreNoSilence(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("file"))
	server.Slots, server.Before = 1, func(op uint32, _ int) uint32 {
		if op == nfstest.Lookup {
			time.Sleep(time.Second)
		}
		return 0
	}
	must.Value(dial(t, server.Listen(t), &nfs4.Config{TCP: true, Timeout: 400 * time.Millisecond}).FS(t.Context()).Stat("file"))
}

func TestAPutInDoubtHoldsUpNoOtherAndNamesItsDeadline(t *testing.T) {
	server, release := nfstest.New(), make(chan struct{})
	defer close(release)
	server.Before = func(op uint32, n int) uint32 {
		if op == nfstest.Write && n == 1 {
			<-release
		}
		return 0
	}
	files := connect(t, server)
	brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	must.Match(t, files.WithContext(brief).WriteFile("slow", []byte("1"), 0o644), context.DeadlineExceeded)
	must.OK(t, files.WriteFile("other", []byte("2"), 0o644))
}
