//go:build linux

package nfs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// dial returns the site's directory through nfs4, and the connection's counters.
func (s *site) dial(config rpcrdma.ClientConfig) (*nfs4.FS, func() rpcrdma.Stats) {
	client := must.Value(nfs4.Dial(s.Context(), s.server.Device.Addr.String(), &nfs4.Config{RDMA: config}))
	s.Cleanup(func() { must.OK(s, client.Close()) })
	return must.Value(client.FS(s.Context()).Dir(filepath.Base(s.export))), client.Transport().(*rpcrdma.Client).Stats
}

// Each form of RFC 8166 carries the right bytes, as the server's own disk shows.
func TestChunkForms(t *testing.T) {
	for _, strategy := range []frwr.Strategy{frwr.PerCall, frwr.Windows} {
		t.Run(strategy.String(), func(t *testing.T) {
			s := newSite(t)
			files, stats := s.dial(rpcrdma.ClientConfig{
				// On a busy host rxe may resend, and then runs a bind twice, which ends the connection.
				Strategy: strategy, CM: rdmacm.Config{AckTimeout: 8 * time.Second},
			})
			uses := func(form string, counter func(rpcrdma.Stats) uint64, right func() bool) {
				t.Helper()
				before := stats()
				if !right() {
					t.Errorf("%s: the bytes differ", form)
				}
				after := stats()
				if counter(after) == counter(before) {
					t.Errorf("%s was not used", form)
				}
				if invalidated := after.RemoteInvalidations > before.RemoteInvalidations; invalidated != (strategy == frwr.Windows) {
					t.Errorf("%s: remote invalidation: %v", form, invalidated)
				}
			}

			file := must.Value(files.Create("file"))
			for _, size := range []int{4093, 4094, 4095, 4096, 4097, 70001, mib - 1} {
				data := noise[1:][:size]
				uses(fmt.Sprint("a Read chunk of ", size), func(s rpcrdma.Stats) uint64 { return s.ReadChunks }, func() bool {
					must.Value(file.WriteAt(data, 0))
					return bytes.Equal(must.Value(os.ReadFile(s.export+"/file")), data)
				})
				uses(fmt.Sprint("a Write chunk of ", size), func(s rpcrdma.Stats) uint64 { return s.WriteChunks }, func() bool {
					guarded := bytes.Repeat([]byte{0xee}, size+8)
					must.Value(file.ReadAt(guarded[4:][:size], 0))
					return bytes.Equal(guarded, []byte("\xee\xee\xee\xee"+string(data)+"\xee\xee\xee\xee"))
				})
			}
			must.OK(t, file.Close())

			target := strings.Repeat("0123456789/", 372) + "end"
			uses("a long call", func(s rpcrdma.Stats) uint64 { return s.LongCalls }, func() bool {
				must.OK(t, files.Symlink(target, "link"))
				return must.Value(os.Readlink(s.export+"/link")) == target
			})
			replyChunks := func(s rpcrdma.Stats) uint64 { return s.ReplyChunks }
			uses("a long reply with a link", replyChunks, func() bool { return must.Value(files.ReadLink("link")) == target })
			for i := range 600 { // more than one reply holds
				must.OK(t, os.WriteFile(fmt.Sprintf("%s/%0200d", s.export, i), nil, 0o644))
			}
			uses("a long reply with a listing", replyChunks, func() bool {
				return names(must.Value(files.ReadDir("."))) == names(must.Value(os.ReadDir(s.export)))
			})
			if end := stats(); end.Reconnects > 0 || end.Binds+end.Registrations != end.Revocations+end.RemoteInvalidations {
				t.Errorf("a connection broke, or a key is still live: %+v", end)
			}
		})
	}
}

func names(entries []os.DirEntry) (all string) {
	for _, entry := range entries {
		all += entry.Name() + "/"
	}
	return all
}

// Taking a buffer back from the server can cost the connection, and must cost no more.
func TestACancelledReadSparesTheSession(t *testing.T) {
	s := newSite(t)
	const size = 16 * mib
	s.makeFile(s.export+"/file", size)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	const clients = "/proc/fs/nfsd/clients/*/info"
	others, chunks := must.Value(filepath.Glob(clients)), 0
	files, _ := s.dial(rpcrdma.ClientConfig{Trace: func(event rpcrdma.Event) {
		if event.Kind == rpcrdma.WriteChunk {
			if chunks++; chunks == nfs4.DefaultDepth {
				cancel()
			}
		}
	}})
	client := slices.DeleteFunc(must.Value(filepath.Glob(clients)), func(path string) bool { return slices.Contains(others, path) })
	if err := files.WithContext(ctx).Get("file", io.Discard); err == nil {
		t.Fatal("the read was not cancelled")
	}
	s.wantStream(bytes.NewReader(must.Value(files.ReadFile("file"))), size, func() {})
	s.eventually("the server could call the same client back", func() bool {
		must.Value(files.Stat("file"))
		return bytes.Contains(must.Value(os.ReadFile(client[0])), []byte("callback state: UP"))
	})
}
