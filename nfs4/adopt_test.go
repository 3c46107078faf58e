package nfs4_test

import (
	"bytes"
	"os"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/nfs4"
)

func TestAdoptedMemoryIsReadAndWrittenInPlace(t *testing.T) {
	scripted := nfstest.New()
	address := serveRDMA(t, scripted, nil).Addr().String()
	kernel, _ := sys.Current().(*sim.Kernel)
	memory := noise(200_000)
	source, target := memory[:100_000], memory[100_000:]
	adopted := must.Value(frwr.Adopt(memory, nil))
	defer func() { must.OK(t, adopted.Release(t.Context())) }()
	file := must.Value(dial(t, address, &nfs4.Config{}).FS(t.Context()).OpenFile("f", os.O_CREATE|os.O_RDWR|os.O_SYNC, 0o600))
	defer file.Close()

	var open [2]bool
	scripted.Before = func(op uint32, _ int) (status uint32) {
		open[0] = open[0] || op == nfstest.Write && kernel.Exposed(source)
		open[1] = open[1] || op == nfstest.Read && kernel.Exposed(target)
		return 0
	}
	both := func() {
		must.Value(file.WriteAt(source, 0))
		must.Value(file.ReadAt(target, 0))
	}
	both()
	registered := kernel.FailSyscall(sim.RegisterMR, 1, syscall.EPERM)
	clear(target)
	if both(); !bytes.Equal(source, target) || open != [2]bool{true, true} || registered.Fired() {
		t.Errorf("the bytes differ, a copy was sent in their place (open: %v), or memory was registered again", open)
	}
}
