package mlx5_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/uverbs"
)

func adapter(config sim.DeviceConfig) *sim.Config {
	return &sim.Config{Devices: []sim.DeviceConfig{config}}
}

func TestManyQueuePairsWorkOnEveryShape(t *testing.T) {
	for name, shape := range map[string]struct {
		config *sim.Config
		pages  int // of registers: the shared one, and those for BlueFlame
	}{
		"usual":              {nil, 1 + 8},
		"no write-combining": {adapter(sim.DeviceConfig{NoWriteCombining: true}), 1},
		"few pages":          {adapter(sim.DeviceConfig{UARs: 3}), 3},
		"64 KiB pages":       {&sim.Config{PageSize: 64 << 10}, 1 + 1},
		"CQE version 0":      {adapter(sim.DeviceConfig{CQEVersion0: true}), 1 + 8},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, shape.config)
			// Each generation inherits registers that were left on either half.
			for range 3 {
				var qps []*uverbs.QP
				for range 70 {
					qps = append(qps, r.looped(uverbs.QPConfig{SendDepth: 2, RecvDepth: 2, MaxInline: 200}))
				}
				for i, qp := range qps {
					for range 1 + i%3 {
						r.echo(qp, fmt.Appendf(nil, "%*d", 3*i%200, i))
					}
				}
				for _, qp := range qps {
					must.OK(t, qp.Close())
				}
			}
			if got := r.kernel.Usage().UARs; got != shape.pages && r.kernel.PageSize() == 4096 {
				t.Errorf("%d pages of registers are in use, want %d", got, shape.pages)
			}
		})
	}
}

func (r *rig) echo(qp *uverbs.QP, message []byte) {
	r.t.Helper()
	_, err := qp.PostRecv([]uverbs.RecvWR{{ID: 1, SGEs: r.sges(0, len(message))}})
	must.OK(r.t, err)
	r.post(qp, uverbs.SendWR{ID: 2, Inline: message, Flags: uverbs.Signaled})
	if r.expect(1, 2); !bytes.HasPrefix(r.mr.Bytes(), message) {
		r.t.Fatalf("%q did not arrive", message)
	}
}

func TestTransfersAroundAPageLeaveTheCanaries(t *testing.T) {
	const canary = 0xc5
	r := newRig(t, nil)
	page, memory := r.kernel.PageSize(), r.mr.Bytes()
	qp := r.looped(uverbs.QPConfig{SendDepth: 4})
	window, err := r.pd.AllocMW()
	must.OK(t, err)
	defer func() { must.OK(t, window.Close()) }()
	for i := range 2 * page {
		memory[i] = byte(i % canary)
	}
	key, source, targets := window.RKey(), memory[:2*page], memory[2*page:]
	for _, start := range []int{page - 65, page - 64, page - 9, page - 8, page - 1, page, page + 1} {
		for _, length := range []int{1, 7, 8, 9, 63, 64, 65, 128, page - 1} {
			want := bytes.Repeat([]byte{canary}, len(targets))
			copy(targets, want)
			copy(want[start:], source[start:][:length])
			// Over the laps, the bind's key list falls on every block of the ring.
			bind := uverbs.Bind{Range: r.sges(2*page+start, length)[0], NewKey: key&^0xff | (key+1)&0xff, Access: uverbs.RemoteWrite}
			r.post(qp, uverbs.SendWR{Op: uverbs.OpBind, RKey: key, Bind: &bind},
				uverbs.SendWR{Op: uverbs.OpWrite, SGEs: r.sges(start, length), RemoteAddr: bind.Range.Addr, RKey: bind.NewKey, Flags: uverbs.Signaled, ID: 1})
			r.expect(1)
			key = bind.NewKey
			r.post(qp, uverbs.SendWR{Op: uverbs.OpLocalInvalidate, RKey: key}, uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Signaled, ID: 2})
			if r.expect(2); !bytes.Equal(targets, want) {
				t.Fatalf("a write of %d bytes at %d changed other bytes", length, start)
			}
		}
	}
}

func TestDoorbellPageBeyond16Bits(t *testing.T) {
	kernel := fakemlx5.New(fakemlx5.Shape{FirstUAR: 0x12345})
	library, err := oracle.OpenVerbena(kernel)
	must.OK(t, err)
	defer func() { must.OK(t, errors.Join(library.Close(), kernel.Close())) }()
	_, err = library.CreateCQ(1)
	must.OK(t, err)
	if must.OK(t, library.Arm(0, true)); kernel.CQs[0].UAR[0x20] != 1 {
		t.Error("the doorbell is not on the CQ's page")
	}
}

func TestOversizedQueuesNameTheFieldAndItsLimit(t *testing.T) {
	r := newRig(t, nil)
	for want, config := range map[string]uverbs.QPConfig{
		"MaxInline is 829, and can be at most 828 ":   {MaxInline: 829},
		"MaxInline is 893, and can be at most 892 ":   {MaxInline: 893, Type: uverbs.UD},
		"SendDepth is 8193, and can be at most 8192 ": {SendDepth: 8193},
		"SendDepth is 4097, and can be at most 4096 ": {SendDepth: 4097, MaxInline: 316},
	} {
		config.SendCQ = r.cq
		if _, err := r.pd.CreateQP(config); !errors.Is(err, uverbs.ErrTooLarge) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestTheLongestInlineMessageArrives(t *testing.T) {
	r := newRig(t, nil)
	r.echo(r.looped(uverbs.QPConfig{MaxInline: 828}), fmt.Appendf(nil, "%828s", "end"))
}
