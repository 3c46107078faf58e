package nfs4_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
)

func TestALostReplyComesFromTheSlot(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("file"))
	server.After = at(nfstest.Remove, 1, server.Drop)
	must.OK(t, connect(t, server).Remove("file"))
	if n := server.Count(nfstest.Remove); n != 1 {
		t.Errorf("REMOVE ran %d times", n)
	}
}

func TestAResentCallWaitsForItsFirstCopy(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("file"))
	server.Before = func(op uint32, _ int) uint32 {
		if op == nfstest.Remove {
			before := server.Count(nfstest.Sequence)
			server.Drop()
			must.Eventually(t, "the call came twice more", func() bool { return server.Count(nfstest.Sequence) >= before+2 })
		}
		return 0
	}
	must.OK(t, connect(t, server).Remove("file"))
	if n := server.Count(nfstest.Remove); n != 1 {
		t.Errorf("REMOVE ran %d times", n)
	}
}

func TestARestartBeforeTheReplyLeavesTheOutcomeUnknown(t *testing.T) {
	server := nfstest.New(nfstest.File("").Named("file"))
	server.After = at(nfstest.Remove, 1, server.Restart)
	files := connect(t, server)
	if err := files.Remove("file"); !errors.Is(err, oncrpc.ErrOutcomeUnknown) || server.Count(nfstest.Remove) != 1 {
		t.Errorf("got %v after %d runs", err, server.Count(nfstest.Remove))
	}
	must.OK(t, files.Mkdir("next", 0o755))
}

// A call that got the abandoned one's sequence number would get its cached reply.
func TestTheSlotOfACancelledCall(t *testing.T) {
	for _, test := range []struct {
		heldAt uint32
		ends   bool // before the next call is made
	}{{nfstest.Remove, true}, {nfstest.Remove, false}, {nfstest.Sequence, false}} {
		server, release := nfstest.New(nfstest.File("").Named("a"), nfstest.File("").Named("b")), make(chan struct{})
		ctx, cancel := context.WithCancel(t.Context())
		var armed atomic.Bool
		server.Slots, server.Before = 1, func(op uint32, _ int) uint32 {
			if op == test.heldAt && armed.Swap(false) {
				cancel()
				<-release
			}
			return 0
		}
		ended := make(chan struct{})
		server.After = at(nfstest.Remove, 1, func() { close(ended) })
		files := connect(t, server)
		armed.Store(true)
		err := files.WithContext(ctx).Remove("a")
		must.Match(t, err, context.Canceled)
		must.Match(t, err, oncrpc.ErrOutcomeUnknown)
		time.AfterFunc(20*time.Millisecond, func() { close(release) })
		if test.ends {
			<-ended
		}
		must.OK(t, files.Remove("b"))
		if _, left := server.Files()["b"]; left || server.Count(nfstest.CreateSession) != 1 {
			t.Errorf("the next call did not run, or needed a new session")
		}
		<-release
		cancel()
	}
}

func TestAnOpenFileOutlivesARestart(t *testing.T) {
	server := nfstest.New()
	file := must.Value(connect(t, server).Create("file"))
	must.Value(file.Write([]byte("before, ")))
	must.OK(t, file.Sync())
	server.Restart()
	must.Value(file.Write([]byte("after")))
	must.OK(t, file.Close())
	wantFiles(t, server, map[string]string{"file": "before, after"})
}

func TestAFailedCommitIsNotForgotten(t *testing.T) {
	server := nfstest.New()
	server.Before = refuse(nfstest.Commit, 1, 1, nfstest.IO)
	file := must.Value(connect(t, server).Create("file"))
	must.Value(file.Write([]byte("data")))
	must.Match(t, file.Sync(), syscall.EIO)
	_, err := file.Write([]byte("more"))
	must.Match(t, err, nfs4.ErrWriteLost)
	must.Match(t, file.Close(), syscall.EIO)
}

func TestGraceAndDelayAreWaitedOut(t *testing.T) {
	for _, op := range []uint32{
		nfstest.CreateSession, nfstest.Sequence, nfstest.Open, nfstest.Write, nfstest.Commit, nfstest.Close, nfstest.Rename, nfstest.Read, nfstest.GetAttr,
	} {
		for _, status := range []uint32{nfstest.Delay, nfstest.Grace} {
			server, told := nfstest.New(), false
			server.Before = refuse(op, 1, 3, status)
			files := dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock, OnGrace: func() { told = true }}).FS(t.Context())
			want := map[string]string{"small": "small", "large": string(noise(5 * testBlock))}
			for _, name := range []string{"small", "large"} {
				must.OK(t, files.WriteFile(name, []byte(want[name]), 0o644))
				if string(must.Value(files.ReadFile(name))) != want[name] {
					t.Errorf("operation %d: %s differs", op, name)
				}
			}
			if wantFiles(t, server, want); op == nfstest.Open && told != (status == nfstest.Grace) {
				t.Errorf("status %d: OnGrace was called: %v", status, told)
			}
		}
	}
}

func TestAWaitEndsWithItsContext(t *testing.T) {
	server := nfstest.New()
	server.Before = refuse(nfstest.Open, 1, 1000, nfstest.Grace)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := dial(t, server.Listen(t), &nfs4.Config{TCP: true, OnGrace: cancel}).FS(ctx).Create("file")
	if must.Match(t, err, context.Canceled); !strings.Contains(err.Error(), "grace period") {
		t.Errorf("the error hides the reason: %v", err)
	}
}

func TestAServerThatForgetsEverySessionIsGivenUp(t *testing.T) {
	server := nfstest.New()
	server.Before = refuse(nfstest.Sequence, 3, 1000, nfstest.BadSession)
	_, err := connect(t, server).Stat(".")
	must.Match(t, err, nfs4.Status(nfstest.BadSession))
}

func TestTheLeaseIsRenewedAndTheBackChannelRestored(t *testing.T) {
	server := nfstest.New()
	server.Lease = 1
	connect(t, server)
	before := server.Count(nfstest.Sequence)
	server.Drop()
	must.Eventually(t, "the idle client renewed its lease and offered its new connection", func() bool {
		_, peer := server.BackChannel()
		return server.Count(nfstest.Sequence) > before && peer != nil
	})
}

func TestTimeoutEndsCallsToASilentServer(t *testing.T) {
	server, silent, release := nfstest.New(), atomic.Bool{}, make(chan struct{})
	defer close(release)
	server.Before = func(uint32, int) uint32 {
		if silent.Load() {
			<-release
		}
		return 0
	}
	client := dial(t, server.Listen(t), &nfs4.Config{TCP: true, Timeout: 200 * time.Millisecond})
	silent.Store(true)
	for range 2 {
		_, err := client.FS(t.Context()).Stat(".")
		must.Match(t, err, os.ErrDeadlineExceeded)
	}
	must.OK(t, client.Close())
}

func TestCloseEndsRunningCalls(t *testing.T) {
	server, entered, release := nfstest.New(nfstest.File(string(noise(20*testBlock))).Named("file")), make(chan struct{}), make(chan struct{})
	defer close(release)
	server.Before = func(op uint32, n int) uint32 {
		if op == nfstest.Read && n == 3 {
			close(entered)
			<-release
		}
		return 0
	}
	client := dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock})
	var closer sync.WaitGroup
	defer closer.Wait()
	closer.Go(func() {
		<-entered
		_ = client.Close()
	})
	must.Match(t, client.FS(t.Context()).Get("file", io.Discard), nfs4.ErrClosed)
	must.Match(t, client.FS(t.Context()).Remove("file"), nfs4.ErrClosed)
	must.Match(t, client.Close(), nfs4.ErrClosed)
}

func TestCallbacks(t *testing.T) {
	const cbRecall, cbRecallAny, cbSequence = 4, 8, 11
	server := nfstest.New()
	connect(t, server)
	session, peer := server.BackChannel()
	must.OK(t, peer.Call(t.Context(), &oncrpc.Call{Program: 0x40000000, Version: 1}))
	for _, test := range []struct {
		session              [16]byte
		sequence, op, status uint32
	}{
		{session, 1, cbRecallAny, 0}, {session, 1, cbRecallAny, 0}, {session, 2, cbRecall, 10001}, {session, 3, 99, 10044},
		{session, 9, cbRecallAny, nfstest.Misordered}, {[16]byte{1}, 4, cbRecallAny, nfstest.BadSession},
	} {
		call := &oncrpc.Call{Program: 0x40000000, Version: 1, Procedure: 1}
		put := func(words ...uint32) {
			for _, word := range words {
				call.Args.Uint32(word)
			}
		}
		put(0, 1, 0, 2, cbSequence)
		call.Args.FixedOpaque(test.session[:])
		put(test.sequence, 0, 0, 0, 0, test.op, 0, 0)
		must.OK(t, peer.Call(t.Context(), call))
		if status := call.Results.Uint32(); status != test.status || status == 0 && !bytes.Contains(call.Results.Rest(), session[:]) {
			t.Errorf("%+v: got the status %d and %x", test, status, call.Results.Rest())
		}
	}
}

func TestTheCallersIdentityIsSent(t *testing.T) {
	server := nfstest.New()
	connect(t, server)
	if got := server.Caller(); int(got.UID) != os.Geteuid() || int(got.GID) != os.Getegid() {
		t.Errorf("the server saw %+v", got)
	}
	dial(t, server.Listen(t), &nfs4.Config{TCP: true, Credential: &oncrpc.SysCredential{UID: 7, Groups: []uint32{8, 9}}})
	if got := server.Caller(); got.UID != 7 || !slices.Equal(got.Groups, []uint32{8, 9}) {
		t.Errorf("the server saw %+v", got)
	}
}

func TestDialNamesTheCause(t *testing.T) {
	refusing := func(op, status uint32) string {
		server := nfstest.New()
		server.Before = refuse(op, 1, 1, status)
		return server.Listen(t)
	}
	for _, test := range []struct {
		address string
		config  nfs4.Config
		want    string
	}{
		{":2049", nfs4.Config{}, "names no host"},
		{"127.0.0.1:nfs", nfs4.Config{}, "port"},
		{"127.0.0.1:0", nfs4.Config{Depth: -1}, "depth"},
		{"127.0.0.1:0", nfs4.Config{BlockSize: 1 << 30}, "block size"},
		{refusing(nfstest.ExchangeID, 10021), nfs4.Config{}, "does not offer NFSv4.1"},
		{refusing(nfstest.PutRootFH, nfstest.Perm), nfs4.Config{}, "reserved source port"},
		{refusing(nfstest.PutRootFH, nfstest.NoEnt), nfs4.Config{}, "exports nothing"},
	} {
		test.config.TCP = true
		if _, err := nfs4.Dial(t.Context(), test.address, &test.config); !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}

func TestImpossibleNamesAreRefused(t *testing.T) {
	for _, name := range []string{"../escape", "/etc/passwd", "a/b", "", "zero\x00", strings.Repeat("x", 2000)} {
		entries, err := connect(t, nfstest.New(nfstest.File("").Named(name))).ReadDir(".")
		if must.Match(t, err, nfs4.ErrBadReply); len(entries) > 0 {
			t.Errorf("got %v", entries)
		}
	}
	server := nfstest.New(nfstest.Dir().Named(".."), nfstest.Dir().Named("."), nfstest.Link("x").Named("twice"), nfstest.Dir().Named("twice"))
	if entries := must.Value(connect(t, server).ReadDir(".")); len(entries) != 1 || entries[0].Type() != fs.ModeSymlink {
		t.Errorf("got %v", entries)
	}
}
