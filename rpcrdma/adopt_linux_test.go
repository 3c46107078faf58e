package rpcrdma_test

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func adopt(t *testing.T, memory []byte, config frwr.AdoptConfig) {
	t.Helper()
	adopted, err := frwr.Adopt(memory, &config)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, adopted.Release(testContext(t))) })
}

func openDomain(t *testing.T, d *rdmatest.Device, config *frwr.DomainConfig) *frwr.Domain {
	device, err := uverbs.Open(d.Name)
	must.OK(t, err)
	domain, err := frwr.NewDomain(device, config)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, errors.Join(domain.Close(), device.Close())) })
	return domain
}

// fileServer answers each call with all of a mapped file.
func fileServer(file []byte) oncrpc.Handler {
	return oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		reply.Bulk(file)
		return nil
	})
}

func fetch(t *testing.T, client *rpcrdma.Client, into, want []byte) {
	t.Helper()
	clear(into)
	call := &oncrpc.Call{Buffers: [][]byte{into}, Idempotent: true}
	if must.OK(t, client.Call(testContext(t), call)); !bytes.Equal(call.Results.Bulk(), want) {
		t.Fatal("other bytes came")
	}
}

func TestAdoptedMemoryTravelsWithNoCopyAndNoSystemCall(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	content := noise(1, 100_000)
	file, _ := stage.MapFile(t, t.TempDir(), content, unix.PROT_READ)
	target := make([]byte, len(content))
	adopt(t, file, frwr.AdoptConfig{ReadOnly: true})
	adopt(t, target, frwr.AdoptConfig{})
	var open atomic.Bool
	server := serve(t, d, oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
		open.Store(kernel.Exposed(target))
		return fileServer(file).ServeRPC(ctx, request, reply)
	}), rpcrdma.ServerConfig{MaxPinned: 1}) // so no staging buffer can be pinned
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{})
	fetch(t, client, target, content)

	before := doorbells(d.Counts(t))
	called := kernel.FailSyscall(sim.RegisterMR, 1, unix.EPERM)
	const calls = 20
	for range calls {
		fetch(t, client, target, content)
	}
	// A copy through the server's ring would take a doorbell for each few pieces.
	if rung := doorbells(d.Counts(t)) - before; called.Fired() || !open.Load() || rung > 2*calls {
		t.Errorf("registered again: %v; the caller's own buffer was open: %v; %d doorbells", called.Fired(), open.Load(), rung)
	}
}

func doorbells(counts map[uint32]rdmatest.Counts) (sum uint64) {
	for _, c := range counts {
		sum += c.Doorbells
	}
	return sum
}

func TestGivenDomainsKeepTheirMemoryAcrossConnections(t *testing.T) {
	eachStrategy(t, func(t *testing.T, d *rdmatest.Device, strategy frwr.Strategy) {
		near, far := openDomain(t, d, nil), openDomain(t, d, &frwr.DomainConfig{Server: true})
		content := noise(1, 300_000)
		file, _ := stage.MapFile(t, t.TempDir(), content, unix.PROT_READ|unix.PROT_WRITE)
		target := make([]byte, len(content))
		adopt(t, file, frwr.AdoptConfig{ReadOnly: true, Domains: []*frwr.Domain{far}})
		adopt(t, target, frwr.AdoptConfig{Domains: []*frwr.Domain{near}})
		pinned := near.Pinned() + far.Pinned()
		for range 3 {
			server := serve(t, d, fileServer(file), rpcrdma.ServerConfig{Domain: far})
			client := dial(t, server.Addr(), rpcrdma.ClientConfig{Domain: near, Strategy: strategy})
			fetch(t, client, target, content)
			must.OK(t, errors.Join(client.Close(), server.Close()))
			equal(t, "the bytes pinned", near.Pinned()+far.Pinned(), pinned)
		}
	})
}

func TestPerCallKeysNeverLieInAGivenDomain(t *testing.T) {
	d := rdmatest.Simulated(t)
	domain := openDomain(t, d, nil)
	var during atomic.Int64
	server := serve(t, d, oncrpc.HandlerFunc(func(context.Context, *oncrpc.Request, *oncrpc.Reply) error {
		during.Store(domain.Pinned())
		return nil
	}), rpcrdma.ServerConfig{})
	client := dial(t, server.Addr(), rpcrdma.ClientConfig{Domain: domain, Strategy: frwr.PerCall})
	must.OK(t, client.Call(testContext(t), &oncrpc.Call{Buffers: [][]byte{make([]byte, 1<<20)}}))
	equal(t, "the bytes in the given domain", during.Load(), 0)
	equal(t, "the registrations", client.Stats().Registrations, 1)
}
