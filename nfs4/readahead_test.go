package nfs4_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

// reading is an open file, on a clock of its own where each READ takes a millisecond.
type reading struct {
	*testing.T
	*nfs4.File
	server    *nfstest.Server
	client    *nfs4.Client
	transport *rpcrdma.Client
	data      []byte
}

func withFile(t *testing.T, size int, config nfs4.Config, test func(r *reading)) {
	synctest.Test(t, func(t *testing.T) {
		r := &reading{T: t, data: noise(size)}
		r.server = nfstest.New(nfstest.File(string(r.data)).Named("file"))
		r.server.Before = func(op uint32, _ int) uint32 {
			if op == nfstest.Read {
				time.Sleep(time.Millisecond)
			}
			return 0
		}
		config.RDMA.Polling = uverbs.Sleep
		r.client = dial(t, serveRDMA(t, r.server, &rpcrdma.ServerConfig{Polling: uverbs.Sleep}).Addr().String(), &config)
		r.transport = r.client.Transport().(*rpcrdma.Client)
		r.File = must.Value(r.client.FS(context.Background()).OpenFile("file", os.O_RDWR, 0))
		test(r)
		time.Sleep(200 * time.Millisecond)
		if buffers, _, _ := r.client.Held(); buffers != 0 {
			t.Errorf("an idle file holds %d buffers", buffers)
		}
		must.OK(t, r.Close())
	})
}

// next reads n bytes, and compares them with what the server has now.
func (r *reading) next(n int) {
	r.Helper()
	at, got := must.Value(r.Seek(0, io.SeekCurrent)), make([]byte, n)
	if got = got[:must.Value(r.Read(got))]; !bytes.Equal(got, r.data[at:min(int(at)+n, len(r.data))]) {
		r.Fatalf("the %d bytes at %d are wrong", len(got), at)
	}
}

// changeBehind is a write by another client.
func (r *reading) changeBehind(data []byte) {
	node := r.server.Find("file")
	r.server.Locked(func() { node.Data, r.data = data, data })
}

func (r *reading) fetched() int { return int(r.transport.Stats().BytesReceived) }

func TestSequentialReadsTakeFewCalls(t *testing.T) {
	for config, most := range map[*nfs4.Config]int{{}: 45, {NoReadAhead: true}: 512} {
		withFile(t, 16<<20, *config, func(r *reading) {
			start := time.Now()
			for range 512 {
				r.next(32 << 10)
			}
			calls, took := r.server.Count(nfstest.Read), time.Since(start)
			if calls > most || config.NoReadAhead && calls < most || !config.NoReadAhead && took > 12*time.Millisecond {
				t.Errorf("it took %d calls and %v", calls, took)
			}
		})
	}
}

func TestRandomAndSlowReadersFetchLittleExtra(t *testing.T) {
	withFile(t, 16<<20, nfs4.Config{}, func(r *reading) {
		random := rand.New(rand.NewPCG(1, 2))
		for range 100 {
			must.Value(r.Seek(random.Int64N(15<<20), io.SeekStart))
			r.next(16)
			r.next(5000)
		}
		for range 10 {
			time.Sleep(time.Second)
			r.next(4096)
		}
		for offset := range int64(10) {
			must.Value(r.ReadAt(make([]byte, 4096), offset*4096))
		}
		if calls := r.server.Count(nfstest.Read); calls != 220 {
			t.Errorf("220 reads took %d calls", calls)
		}
		must.Value(r.Seek(0, io.SeekStart))
		before := r.fetched()
		for range 256 {
			r.next(32 << 10)
			time.Sleep(10 * time.Millisecond)
		}
		if fetched := r.fetched() - before; fetched > 8<<20*11/10 {
			t.Errorf("a slow reader of 8 MiB fetched %d bytes", fetched)
		}
	})
}

func TestWhatWasReadAheadIsNotUsedOnceItMayBeWrong(t *testing.T) {
	for name, change := range map[string]func(r *reading){
		"a write through another File": func(r *reading) {
			other := must.Value(r.client.FS(r.Context()).OpenFile("file", os.O_WRONLY, 0))
			defer other.Close()
			r.data = noise(len(r.data) - 1)
			must.Value(other.WriteAt(r.data, 0))
		},
		"another client's write, and a pause": func(r *reading) {
			r.changeBehind(noise(len(r.data) - 1))
			time.Sleep(100 * time.Millisecond)
		},
		"another client's write, and steady reading": func(r *reading) {
			r.changeBehind(noise(len(r.data) - 1))
			for range 10 {
				must.Value(r.Read(make([]byte, 1)))
				time.Sleep(10 * time.Millisecond)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			withFile(t, 1<<20, nfs4.Config{}, func(r *reading) {
				for range 10 {
					r.next(4096)
				}
				change(r)
				r.next(4096)
			})
		})
	}
}

func TestTheEndOfAFileIsNeverRemembered(t *testing.T) {
	withFile(t, 50_000, nfs4.Config{}, func(r *reading) {
		for range 49 {
			r.next(1000)
		}
		r.changeBehind(append(r.data, noise(3000)...))
		for range 2 {
			r.next(2000)
		}
		_, err := r.Read(make([]byte, 1))
		must.Match(t, err, io.EOF)
		r.changeBehind(append(r.data, 1))
		r.next(1)
	})
}

func TestAWaitingPutKeepsItsTemporaryFileFresh(t *testing.T) {
	withFile(t, 1, nfs4.Config{}, func(r *reading) {
		source, w := io.Pipe()
		go func() {
			must.Value(w.Write(noise(100_000)))
			time.Sleep(3 * time.Hour)
			r.server.Locked(func() {
				if age := time.Since(r.server.Root.Entries[1].Node.Changed); age > time.Minute {
					t.Errorf("it has not changed for %v", age)
				}
			})
			_ = w.Close()
		}()
		must.OK(t, r.client.FS(r.Context()).Put("new", source, 0o644))
	})
}
