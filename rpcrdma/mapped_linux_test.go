package rpcrdma_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func mapFile(t *testing.T, path string, content []byte, protection int) []byte {
	check(t, os.WriteFile(path, content, 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(content), protection, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(mapped)) })
	return mapped
}

// The size is beyond that which the client copies anyway.
func TestBulkGoesFromOneMappedFileToAnother(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		dir, content := stage.DiskDir(t), noise(1, 1<<20+5)
		server := serve(t, d, newProgram(t), rpcrdma.ServerConfig{})
		for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
			target := filepath.Join(dir, strategy.String())
			call := oncrpc.Call{Program: testProgram, Version: 1, Procedure: procMirror, MaxResults: 64}
			call.Args.Uint32(1)
			call.Args.Opaque(nil)
			call.Args.Bulk(mapFile(t, target+".source", content, unix.PROT_READ))
			call.Args.Opaque(nil)
			call.Buffers = [][]byte{mapFile(t, target, make([]byte, len(content)), unix.PROT_READ|unix.PROT_WRITE)}
			check(t, dial(t, server.Addr(), rpcrdma.ClientConfig{Strategy: strategy}).Call(testContext(t), &call))
			got, err := os.ReadFile(target)
			if check(t, err); !bytes.Equal(got, content) {
				t.Errorf("%v: the file does not hold what was sent", strategy)
			}
		}
	})
}
