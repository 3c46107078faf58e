package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m) }

// waitLimit only turns a hang into a failure.
const waitLimit = 20 * time.Second

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error, text string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), text) {
		t.Errorf("the error is %v; want %q, with %q", err, want, text)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func simulatedAddress(t *testing.T) string {
	return netip.AddrPortFrom(rdmatest.Simulated(t).Addr, 20049).String()
}

type testServer struct {
	blobs   *store
	metrics string // the URL
	stop    func()
}

func startServer(t *testing.T, address string, capacity int) testServer {
	t.Helper()
	metrics, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	blobs := newStore(capacity)
	server, err := listen(t.Context(), address, blobs)
	check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() { served <- serve(ctx, server, metrics) }()
	stop := sync.OnceFunc(func() {
		cancel()
		if err := errors.Join(<-served, blobs.arena.Close()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return testServer{blobs, "http://" + metrics.Addr().String() + "/metrics", stop}
}

func connect(t *testing.T, address string) *client {
	t.Helper()
	c, err := dial(t.Context(), address, waitLimit)
	check(t, err)
	t.Cleanup(func() { check(t, c.Close()) })
	return c
}

// valueOf differs from every other key's value in each byte, so that reused memory shows.
func valueOf(key, size int) []byte { return bytes.Repeat([]byte{byte(key + 1)}, size) }

func TestPutGetDelete(t *testing.T) {
	address := simulatedAddress(t)
	startServer(t, address, 2*maxValue)
	c, ctx, buffer := connect(t, address), t.Context(), make([]byte, maxValue)
	for i, size := range []int{0, 1, 4095, 100_001, maxValue} {
		check(t, c.Put(ctx, "key", valueOf(i, size)))
		got, err := c.Get(ctx, "key", buffer)
		check(t, err)
		if !bytes.Equal(got, valueOf(i, size)) {
			t.Errorf("a value of %d bytes came back as %d other bytes", size, len(got))
		}
	}
	check(t, c.Delete(ctx, "key"))
	_, err := c.Get(ctx, "key", buffer)
	wantError(t, err, errNotFound, `get "key": no such key`)
	wantError(t, c.Delete(ctx, "key"), errNotFound, `delete "key": no such key`)
}

func TestValueTooLarge(t *testing.T) {
	address := simulatedAddress(t)
	startServer(t, address, 100_000)
	c, ctx := connect(t, address), t.Context()
	check(t, c.Put(ctx, "key", valueOf(0, 50_000)))
	wantError(t, c.Put(ctx, "key", make([]byte, maxValue+1)), errTooLarge, "the most is 4194304 bytes")
	wantError(t, c.Put(ctx, "key", make([]byte, 100_000)), errTooLarge, `put "key" of 100000 bytes`)
	for _, room := range []int{0, 49_999} {
		_, err := c.Get(ctx, "key", make([]byte, room))
		wantError(t, err, errTooLarge, `get "key"`)
	}
	_, err := c.Get(ctx, "key", make([]byte, 50_000))
	check(t, err) // the refused values have not replaced it
}

func TestMalformedCallChangesNothing(t *testing.T) {
	address := simulatedAddress(t)
	startServer(t, address, 100_000)
	c, ctx := connect(t, address), t.Context()
	wantError(t, c.do(ctx, newCall(procPut, "key")), oncrpc.ErrGarbageArgs, "")
	wantError(t, c.do(ctx, newCall(99, "key")), oncrpc.ErrProcedureUnavailable, "")
	wantError(t, c.Delete(ctx, "key"), errNotFound, "")
}

func TestLeastRecentlyUsedIsEvicted(t *testing.T) {
	address := simulatedAddress(t)
	value := valueOf(0, 1000)
	startServer(t, address, 2*cost("a", value))
	c, ctx := connect(t, address), t.Context()
	check(t, c.Put(ctx, "a", value))
	check(t, c.Put(ctx, "b", value))
	_, err := c.Get(ctx, "a", make([]byte, 1000))
	check(t, err)
	check(t, c.Put(ctx, "c", value))
	wantError(t, c.Delete(ctx, "b"), errNotFound, "")
	check(t, errors.Join(c.Delete(ctx, "a"), c.Delete(ctx, "c")))
}

// The test plays a transport that is slow to send.
func TestEvictedValueLastsUntilItsReplyHasLeft(t *testing.T) {
	const size = 64 << 10
	blobs := newStore(size + size/2)
	defer blobs.arena.Close()
	blobs.put("0", valueOf(0, size))
	b := blobs.recent.Front().Value.(*blob)

	call := newCall(procGet, "0")
	call.Args.Uint64(size)
	request, reply := oncrpc.Request{Procedure: procGet}, oncrpc.Reply{}
	request.Args.Reset(call.Args.Bytes())
	oncrpc.Serve(t.Context(), blobs, &request, &reply)
	for key := 1; key < 100; key++ {
		blobs.put(fmt.Sprint(key), valueOf(key, size))
	}
	if sent := reply.Items()[0].Data; &sent[0] != &b.data[0] || !bytes.Equal(sent, valueOf(0, size)) {
		t.Error("the reply holds a copy, or memory that was used again")
	}
	reply.Finish()
	if blobs.arena.Free(b.data) == nil {
		t.Error("the value was not freed after its reply")
	}
}

// load puts and gets from several goroutines until stop. Any error but a miss is a failure.
func load(t *testing.T, address string, keys, size int) (hits *atomic.Int64, stop func()) {
	hits = new(atomic.Int64)
	var workers sync.WaitGroup
	var stopped atomic.Bool
	for range 2 {
		c := connect(t, address)
		for range 4 {
			workers.Go(func() {
				buffer := make([]byte, size)
				for !stopped.Load() && !t.Failed() {
					key := rand.N(keys)
					got, err := c.Get(context.Background(), fmt.Sprint(key), buffer)
					switch {
					case errors.Is(err, errNotFound):
						err = c.Put(context.Background(), fmt.Sprint(key), valueOf(key, size))
					case err == nil && !bytes.Equal(got, valueOf(key, size)):
						err = fmt.Errorf("key %d has wrong bytes", key)
					case err == nil:
						hits.Add(1)
					}
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	stop = func() {
		stopped.Store(true)
		workers.Wait()
	}
	t.Cleanup(stop)
	return hits, stop
}

func awaitHits(t *testing.T, hits *atomic.Int64, more int64) {
	t.Helper()
	goal := hits.Load() + more
	eventually(t, "the clients have read enough", func() bool { return hits.Load() >= goal || t.Failed() })
}

func TestEvictionUnderConcurrentReads(t *testing.T) {
	const size = 64 << 10
	address := simulatedAddress(t)
	blobs := startServer(t, address, 3*size).blobs
	hits, stop := load(t, address, 6, size)
	awaitHits(t, hits, 1000)
	stop()
	eventually(t, "every reply has released its value", func() bool {
		blobs.mu.Lock()
		defer blobs.mu.Unlock()
		for _, element := range blobs.byKey {
			if element.Value.(*blob).users != 1 {
				return false
			}
		}
		return true
	})
}

func TestRestartFailsNoCall(t *testing.T) {
	const size = 32 << 10
	address := simulatedAddress(t)
	server := startServer(t, address, 4*size)
	hits, stop := load(t, address, 6, size)
	for range 20 {
		awaitHits(t, hits, 30)
		server.stop()
		server = startServer(t, address, 4*size)
	}
	awaitHits(t, hits, 30)
	stop()
}

func TestDeadlineWithNoServer(t *testing.T) {
	address := simulatedAddress(t)
	server := startServer(t, address, 1000)
	c := connect(t, address)
	server.stop()
	c.timeout = 50 * time.Millisecond
	wantError(t, c.Put(t.Context(), "key", nil), context.DeadlineExceeded, `put "key"`)
}

func TestMetricsPage(t *testing.T) {
	address := simulatedAddress(t)
	server := startServer(t, address, 1<<20)
	c := connect(t, address)
	check(t, c.Put(t.Context(), "key", valueOf(0, 100_000)))
	_, err := c.Get(t.Context(), "key", make([]byte, 100_000))
	check(t, err)

	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: waitLimit}
	response, err := web.Get(server.metrics)
	check(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	check(t, err)
	for _, want := range []string{
		"\nblobcache_connections_total 1\n", "\nblobcache_calls_total 2\n", "\nblobcache_failed_handlers_total 0\n",
		"\nblobcache_sent_bytes_total 100", "\nblobcache_received_bytes_total 100", "# TYPE blobcache_pinned_bytes gauge\n",
	} {
		if !strings.Contains(string(page), want) {
			t.Errorf("no %q in\n%s", want, page)
		}
	}
}

func TestCommandsAndSIGTERM(t *testing.T) {
	address := simulatedAddress(t)
	served := make(chan error, 1)
	go func() { served <- runServer(address, "127.0.0.1:0", 1<<20) }()
	eventually(t, "the server is up", func() bool {
		return runClient("put", address, "key", waitLimit, strings.NewReader("value"), nil) == nil
	})
	var out strings.Builder
	if err := runClient("get", address, "key", waitLimit, nil, &out); err != nil || out.String() != "value" {
		t.Errorf("get wrote %q: %v", out.String(), err)
	}
	wantError(t, runClient("put", address, "key", waitLimit, bytes.NewReader(make([]byte, 2*maxValue)), nil), errTooLarge, "")
	wantError(t, runClient("delete", address, "other", waitLimit, nil, nil), errNotFound, "")
	check(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	check(t, <-served)
}
