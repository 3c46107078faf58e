package nfs4_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
)

var putSizes = []int{100, 12*testBlock + 1}

func withOldFile() *nfstest.Server { return nfstest.New(nfstest.File("old").Named("file")) }

// atEachCall runs put once for each of its calls, with a fault just before that
// call's reply.
func atEachCall(t *testing.T, fault func(*nfstest.Server), put func(*nfstest.Server, *nfs4.FS)) {
	t.Helper()
	for struck, position := true, int32(1); struck; position++ {
		t.Run(fmt.Sprint("call ", position), func(t *testing.T) {
			var countdown atomic.Int32
			server := withOldFile()
			server.After = func(uint32, int) {
				if countdown.Add(-1) == 0 {
					fault(server)
				}
			}
			files := connect(t, server)
			countdown.Store(position)
			struck = false
			put(server, files)
			struck = countdown.Swap(-1) <= 0
		})
	}
}

func TestPutSurvivesAFaultAtEachCall(t *testing.T) {
	for _, size := range putSizes {
		for _, fault := range []func(*nfstest.Server){(*nfstest.Server).Drop, (*nfstest.Server).Restart} {
			data := noise(size)
			atEachCall(t, fault, func(server *nfstest.Server, files *nfs4.FS) {
				must.OK(t, files.WriteFile("file", data, 0o644))
				wantFiles(t, server, map[string]string{"file": string(data)})
			})
		}
	}
}

func TestGetSurvivesARestartAtEachCall(t *testing.T) {
	data := noise(putSizes[1])
	atEachCall(t, (*nfstest.Server).Restart, func(server *nfstest.Server, files *nfs4.FS) {
		server.Locked(func() { server.Root.Entries[0].Node = nfstest.File(string(data)) })
		if !bytes.Equal(must.Value(files.ReadFile("file")), data) {
			t.Error("the file differs")
		}
	})
}

func TestPutIsWholeOrAbsentWhenCancelledAtEachCall(t *testing.T) {
	for _, size := range putSizes {
		var cancel atomic.Value
		data := noise(size)
		atEachCall(t, func(*nfstest.Server) { cancel.Load().(context.CancelFunc)() }, func(server *nfstest.Server, files *nfs4.FS) {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			cancel.Store(stop)
			want := string(data)
			if err := files.WithContext(ctx).WriteFile("file", data, 0o644); err != nil {
				must.Match(t, err, context.Canceled)
				want = "old"
			}
			wantFiles(t, server, map[string]string{"file": want})
		})
	}
}

func TestPutFromAStreamSurvivesTheLossOfData(t *testing.T) {
	for _, fault := range []func(*nfstest.Server){(*nfstest.Server).Restart, (*nfstest.Server).ChangeVerifier} {
		server, data := withOldFile(), noise(100*testBlock+1)
		server.Before = func(op uint32, n int) uint32 {
			if op == nfstest.Commit && n%3 == 1 {
				fault(server)
			}
			return 0
		}
		client := dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock, MaxUncommitted: 20 * testBlock})
		must.OK(t, client.FS(t.Context()).Put("file", bytes.NewBuffer(data), 0o644))
		wantFiles(t, server, map[string]string{"file": string(data)})
	}
}

func TestAFailedPutLeavesTheOldFile(t *testing.T) {
	for _, size := range putSizes {
		for _, test := range []struct {
			op, status uint32
			want       error
		}{
			{nfstest.Open, nfstest.Access, fs.ErrPermission}, {nfstest.Write, nfstest.NoSpace, syscall.ENOSPC},
			{nfstest.Commit, nfstest.IO, syscall.EIO}, {nfstest.Rename, nfstest.Perm, fs.ErrPermission},
		} {
			if test.op == nfstest.Commit && size < testBlock {
				continue // a small file's WRITE commits it
			}
			server := withOldFile()
			server.Before = refuse(test.op, 1, 1000, test.status)
			must.Match(t, connect(t, server).WriteFile("file", noise(size), 0o644), test.want)
			if wantFiles(t, server, map[string]string{"file": "old"}); server.Held() != 2 {
				t.Errorf("operation %d: the temporary file is still open", test.op)
			}
		}
		server := withOldFile()
		cut := io.MultiReader(bytes.NewReader(noise(size)), iotest.ErrReader(io.ErrUnexpectedEOF))
		must.Match(t, connect(t, server).Put("file", cut, 0o644), io.ErrUnexpectedEOF)
		wantFiles(t, server, map[string]string{"file": "old"})
	}
}

func TestPutNamesWhatItCouldNotRemove(t *testing.T) {
	server := withOldFile()
	server.Before = func(op uint32, _ int) uint32 {
		return map[uint32]uint32{nfstest.Write: nfstest.NoSpace, nfstest.Remove: nfstest.IO}[op]
	}
	err := connect(t, server).WriteFile("file", []byte("new"), 0o644)
	leftover, ok := errors.AsType[*nfs4.LeftoverError](err)
	if must.Match(t, err, syscall.ENOSPC); !ok {
		t.Fatal(err)
	}
	wantFiles(t, server, map[string]string{"file": "old", leftover.Name: ""})
}

func TestSmallFilesTakeOneRoundTrip(t *testing.T) {
	server := nfstest.New(nfstest.Dir().Named("dir"))
	files, data := dial(t, server.Listen(t), &nfs4.Config{TCP: true}).FS(t.Context()), noise(64<<10-1)
	before := server.Calls()
	must.OK(t, files.PutNew("dir/file", bytes.NewReader(data), 0o644))
	if got := must.Value(files.ReadFile("dir/file")); !bytes.Equal(got, data) || server.Calls()-before != 2 {
		t.Errorf("%d calls, or other data", server.Calls()-before)
	}
	before = server.Calls()
	if must.OK(t, files.WriteFile("dir/file", data, 0o644)); server.Calls()-before != 2 {
		t.Errorf("keeping the old file's access took %d calls", server.Calls()-before)
	}
}

func TestTransfersKeepDepthCallsInFlight(t *testing.T) {
	const depth = 5
	server := nfstest.New()
	server.Before = func(op uint32, n int) uint32 {
		// The first READ comes alone, with the look-up.
		if first := map[uint32]int{nfstest.Write: 1, nfstest.Read: 2}[op]; first > 0 && n >= first {
			must.Eventually(t, "the calls beside this one came", func() bool { return server.Count(op) >= first+depth-1 })
		}
		return 0
	}
	files := dial(t, server.Listen(t), &nfs4.Config{TCP: true, BlockSize: testBlock, Depth: depth}).FS(t.Context())
	must.OK(t, files.WriteFile("file", noise(20*testBlock), 0o644))
	must.OK(t, files.Get("file", io.Discard))
}

func TestGetNeverMixesTwoFiles(t *testing.T) {
	first, second := noise(3*testBlock), noise(2*testBlock+1)
	server := nfstest.New(nfstest.File(string(first)).Named("file"))
	server.After = at(nfstest.Read, 1, func() {
		server.Locked(func() { server.Root.Entries[0].Node = nfstest.File(string(second)) })
	})
	if !bytes.Equal(must.Value(connect(t, server).ReadFile("file")), second) {
		t.Error("the result is neither file")
	}
}

func TestGetReadsAFileThatGrows(t *testing.T) {
	data := noise(9 * testBlock)
	file := nfstest.File(string(data[:testBlock+1]))
	server := nfstest.New(file.Named("file"))
	server.After = at(nfstest.Read, 1, func() { server.Locked(func() { file.Data = data }) })
	if !bytes.Equal(must.Value(connect(t, server).ReadFile("file")), data) {
		t.Error("the file was cut short")
	}
}

func TestGetReportsAFileThatChanges(t *testing.T) {
	for name, change := range map[string]func(data []byte) []byte{
		"in place": func(data []byte) []byte { data[0]++; data[len(data)-1]++; return data },
		"shrinks":  func(data []byte) []byte { return data[:len(data)-2*testBlock] },
		"grows":    func(data []byte) []byte { return append(data, 1) },
	} {
		file := nfstest.File(string(noise(20 * testBlock)))
		server := nfstest.New(file.Named("file"))
		server.Before = func(op uint32, _ int) uint32 {
			if op == nfstest.Open {
				server.Locked(func() { file.Data = change(file.Data) })
			}
			return 0
		}
		files := connect(t, server)
		must.Match(t, files.Get("file", io.Discard), nfs4.ErrChanged)
		if data, err := files.ReadFile("file"); !errors.Is(err, nfs4.ErrChanged) || data != nil || server.Count(nfstest.Open) != 1+3 {
			t.Errorf("%s: ReadFile gave %d bytes and %v", name, len(data), err)
		}
	}
}
