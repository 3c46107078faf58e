package uverbs_test

import (
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestADMABufMovesDataBothWays(t *testing.T) {
	const size, offset, length, addr = 64 << 10, 0x2123, 30_000, 0x7f00_0000_0123
	r := newRig(t, rdmatest.MLX5(t))
	file, memory := stage.DMABuf(t, size)
	a, b := r.pair(uverbs.QPConfig{})
	part := uverbs.DMABuf{FD: int(file.Fd()), Offset: offset, Len: length, Addr: addr}

	for _, change := range []func(*uverbs.DMABuf){
		func(d *uverbs.DMABuf) { d.Len = size },
		func(d *uverbs.DMABuf) { d.FD = int(os.Stdin.Fd()) },
		func(d *uverbs.DMABuf) { d.FD = 1 << 20 },
	} {
		bad := part
		change(&bad)
		r.refused(errorOf(b.pd.RegisterDMABuf(bad, everything)), uverbs.ErrInvalidArgument, "must be an open dma-buf")
	}
	r.refused(errorOf(b.pd.RegisterDMABuf(uverbs.DMABuf{FD: part.FD, Offset: 1, Len: 1}, 0)), uverbs.ErrInvalidArgument, "1 bytes into a page")

	r.on.LimitLockedMemory(t, 0)
	b.mr = must.Value(b.pd.RegisterDMABuf(part, everything|uverbs.RelaxedOrdering))
	r.ok(file.Close())
	if key := stage.CardReport(t).Keys[b.mr.RKey()]; key.Start != addr || key.Length != length || !key.RelaxedWrites {
		t.Errorf("the key is %+v", key)
	}
	a.run(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, length)}, 0), uverbs.OpWrite)
	r.same(memory[offset:][:length], a.memory[:length])
	r.same([]byte{memory[offset-1], memory[offset+length]}, []byte{0, 0})
	b.run(a.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: []uverbs.SGE{b.mr.SGEAt(100, 9000)}}, length), uverbs.OpWrite)
	r.same(a.memory[length:][:9000], a.memory[100:][:9000])

	a.send(b.aim(uverbs.SendWR{Op: uverbs.OpWrite, SGEs: a.span(0, 2)}, length-1))
	a.fails(0, uverbs.StatusRemoteAccess)
	r.ok(b.mr.Close())
}

func TestSoftRoCERefusesADMABuf(t *testing.T) {
	r := newRig(t, rdmatest.Guest(t))
	file, _ := stage.DMABuf(t, 4096)
	r.refused(errorOf(must.Value(r.device.AllocPD()).RegisterDMABuf(uverbs.DMABuf{FD: int(file.Fd()), Len: 4096}, 0)), uverbs.ErrUnsupported, "mlx5")
}
