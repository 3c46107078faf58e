package rpcrdma_test

import (
	"bytes"
	"os"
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
)

// The size is beyond that which the client copies anyway.
func TestBulkGoesFromOneMappedFileToAnother(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		dir, content := stage.DiskDir(t), noise(1, 1<<20+5)
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			source, _ := stage.MapFile(t, dir, content, unix.PROT_READ)
			target, file := stage.MapFile(t, dir, make([]byte, len(content)), unix.PROT_READ|unix.PROT_WRITE)
			call := oncrpc.Call{Program: testProgram, Version: 1, Procedure: procMirror, MaxResults: 64}
			call.Args.Uint32(1)
			call.Args.Opaque(nil)
			call.Args.Bulk(source)
			call.Args.Opaque(nil)
			call.Buffers = [][]byte{target}
			must.OK(t, dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy}).Call(testContext(t), &call))
			got, err := os.ReadFile(file.Name())
			if must.OK(t, err); !bytes.Equal(got, content) {
				t.Errorf("%v: the file does not hold what was sent", strategy)
			}
		}
	})
}

// unpinnable returns memory that no kernel pins for writing, since its last page is read-only.
func unpinnable(t *testing.T, size int) []byte {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, unix.Munmap(memory)) })
	must.OK(t, unix.Mprotect(memory[size-os.Getpagesize():], unix.PROT_READ))
	return memory
}

func TestACopiedBufferGetsOnlyWhatTheServerWroteOrFailsAlone(t *testing.T) {
	const size = 512 << 10
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			p := newProgram(t)
			client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Strategy: strategy})
			must.OK(t, client.Call(testContext(t), &newMirrorCall(heap, 0, 0).Call)) // for more credits
			roomy, tight := newMirrorCall(heap, 1, 0, size, 0).gated(), newMirrorCall(heap, 2, 0, size, 0)
			roomy.Buffers[0], tight.Buffers[0] = unpinnable(t, 2*size), unpinnable(t, size)
			ended := start(testContext(t), client, &roomy.Call)
			receive(t, p.entered)
			copy(roomy.Buffers[0][size:], "from another writer")

			must.Match(t, client.Call(testContext(t), &tight.Call), frwr.ErrNotCopiedBack, unix.EFAULT)
			p.open()
			must.OK(t, receive(t, ended))
			if !bytes.HasPrefix(roomy.Buffers[0], append(roomy.items[0], "from another writer"...)) {
				t.Errorf("%v: the buffer does not hold the result, and then what the other writer put there", strategy)
			}
			equal(t, "the number of connections", client.Stats().Connections, 1)
		}
	})
}

func TestAResultIsNotReportedWhileItsCopyCannotBeClosed(t *testing.T) {
	kernel, d := simtest.Use(t, nil)
	p := newProgram(t)
	client := dial(t, serve(t, d, p, rpcrdma.ServerConfig{}).Addr(), rpcrdma.ClientConfig{Strategy: frwr.PerCall})
	call := newMirrorCall(heap, 1, 0, 512<<10, 0).gated()
	call.Buffers[0] = unpinnable(t, 1<<20)
	ended := start(testContext(t), client, &call.Call)
	receive(t, p.entered)
	kernel.OnSyscall(refusing(sim.DestroyMR))
	p.open()
	must.Match(t, receive(t, ended), frwr.ErrNotCopiedBack)
	kernel.OnSyscall(nil)
}
