package nfs4_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
)

func TestWritesLostInARestartAreMadeAgain(t *testing.T) {
	for name, next := range map[string]func(*nfs4.FS, *nfs4.File) bool{
		"sync":  func(_ *nfs4.FS, f *nfs4.File) bool { return f.Sync() == nil },
		"close": func(*nfs4.FS, *nfs4.File) bool { return true },
		"write": func(_ *nfs4.FS, f *nfs4.File) bool { return must.Value(f.WriteAt([]byte("t"), 2)) == 1 },
		"read":  func(_ *nfs4.FS, f *nfs4.File) bool { return must.Value(f.ReadAt(make([]byte, 4), 0)) == 4 },
		"seek":  func(_ *nfs4.FS, f *nfs4.File) bool { return must.Value(f.Seek(0, io.SeekEnd)) == 4 },
		"get":   func(files *nfs4.FS, _ *nfs4.File) bool { return string(must.Value(files.ReadFile("file"))) == "data" },
		"listing": func(files *nfs4.FS, _ *nfs4.File) bool {
			return must.Value(must.Value(files.ReadDir("."))[0].Info()).Size() == 4
		},
	} {
		t.Run(name, func(t *testing.T) {
			server := nfstest.New()
			files := connect(t, server)
			file := must.Value(files.Create("file"))
			must.Value(file.Write([]byte("data")))
			if server.Restart(); !next(files, file) {
				t.Error("it misses the data")
			}
			must.OK(t, file.Close())
			wantFiles(t, server, map[string]string{"file": "data"})
		})
	}
}

func TestOldDataIsNotWrittenAgainOverNew(t *testing.T) {
	server := nfstest.New()
	files := connect(t, server)
	first := must.Value(files.Create("file"))
	must.Value(first.Write([]byte("0123456789")))
	second := must.Value(files.OpenFile("file", os.O_WRONLY|os.O_SYNC, 0))
	must.Value(second.WriteAt([]byte("new"), 3))
	must.OK(t, second.Close())
	must.Value(first.WriteAt([]byte("tail"), 8))
	must.OK(t, must.Value(files.OpenFile("file", os.O_WRONLY, 0)).Truncate(9))
	server.Restart()
	must.OK(t, first.Close())
	wantFiles(t, server, map[string]string{"file": "012new67t"})
}

func TestAVerifierThatAlwaysChangesStillEnds(t *testing.T) {
	server, data := nfstest.New(), noise(50*testBlock)
	server.Before = func(uint32, int) uint32 { server.ChangeVerifier(); return 0 }
	must.OK(t, connect(t, server).WriteFile("file", data, 0o644))
	if wantFiles(t, server, map[string]string{"file": string(data)}); server.Count(nfstest.Write) > 3*50 {
		t.Errorf("50 blocks took %d writes", server.Count(nfstest.Write))
	}
}

func TestUncommittedDataIsBounded(t *testing.T) {
	const window = 10 * testBlock
	server, release := nfstest.New(), make(chan struct{})
	server.Before = func(op uint32, _ int) uint32 {
		if op == nfstest.Commit {
			<-release
		}
		return 0
	}
	client := dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock, MaxUncommitted: window})
	file, data := must.Value(client.FS(t.Context()).Create("file")), noise(100*testBlock)
	must.Value(file.ReadFrom(bytes.NewReader(data)))
	must.Eventually(t, "a commit has begun unasked", func() bool { return server.Count(nfstest.Commit) > 0 })
	if _, kept, _ := client.Held(); kept == 0 || kept > window {
		t.Errorf("the client keeps %d bytes", kept)
	}
	close(release)
	must.OK(t, file.Close())
	wantFiles(t, server, map[string]string{"file": string(data)})
}

func TestClosingTheClientCommitsAnOpenFile(t *testing.T) {
	for status, want := range map[uint32]error{0: nil, nfstest.NoSpace: syscall.ENOSPC} {
		server := nfstest.New()
		server.Before = refuse(nfstest.Commit, 1, 1, status)
		client := dial(t, server.Listen(t), &nfs4.Config{TCP: true})
		must.Value(must.Value(client.FS(context.Background()).Create("file")).Write([]byte("data")))
		if must.Match(t, client.Close(), want); want == nil {
			wantFiles(t, server, map[string]string{"file": "data"})
		}
	}
}

// holdNth makes the nth operation of a kind wait. The result lets it go on.
func holdNth(server *nfstest.Server, op uint32, n int) (release func()) {
	released := make(chan struct{})
	server.Before = func(got uint32, gotN int) uint32 {
		if got == op && gotN == n {
			<-released
		}
		return 0
	}
	return func() { close(released) }
}

func TestCloseCommitsAWriteThatRunsBesideIt(t *testing.T) {
	server := nfstest.New()
	release := holdNth(server, nfstest.Write, 2)
	file, written := must.Value(connect(t, server).Create("file")), make(chan error)
	must.Value(file.Write([]byte("first, ")))
	go func() {
		_, err := file.Write([]byte("second"))
		written <- err
	}()
	must.Eventually(t, "the second write has begun", func() bool { return server.Count(nfstest.Write) == 2 })
	time.AfterFunc(50*time.Millisecond, release)
	must.OK(t, errors.Join(file.Close(), <-written))
	wantFiles(t, server, map[string]string{"file": "first, second"})
}

func TestSyncCommitsDataThatIsOverwrittenMeanwhile(t *testing.T) {
	server := nfstest.New(nfstest.File("old").Named("file"))
	release := holdNth(server, nfstest.Commit, 1)
	file, synced := must.Value(connect(t, server).OpenFile("file", os.O_WRONLY, 0)), make(chan error)
	must.Value(file.WriteAt([]byte("one"), 0))
	go func() { synced <- file.Sync() }()
	must.Eventually(t, "the commit has begun", func() bool { return server.Count(nfstest.Commit) == 1 })
	must.Value(file.WriteAt([]byte("two"), 0))
	server.ChangeVerifier()
	release()
	must.OK(t, <-synced)
	wantFiles(t, server, map[string]string{"file": "two"})
}

func TestALossThatWasMadeGoodIsNotReportedAgain(t *testing.T) {
	server := nfstest.New()
	server.Before = refuse(nfstest.Commit, 1, 1, nfstest.IO)
	client := dial(t, server.Listen(t), &nfs4.Config{TCP: true})
	failed := must.Value(client.FS(t.Context()).Create("file"))
	must.Value(failed.Write([]byte("data")))
	must.Match(t, failed.Sync(), nfs4.ErrWriteLost)
	must.Value(must.Value(client.FS(t.Context()).Create("file")).Write([]byte("again")))
	must.Match(t, failed.Close(), nfs4.ErrWriteLost)
	must.OK(t, client.Close())
	wantFiles(t, server, map[string]string{"file": "again"})
}
