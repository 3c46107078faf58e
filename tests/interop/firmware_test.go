package interop

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/internal/emulator/card"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// These are those of peers/features.c.
const (
	featureSize   = 8192
	featureOffset = 4096
	featureAddr   = 0x70000000
	featureDepth  = 16
)

// firmwareView is what a job has left on the card, without what differs from run to run.
type firmwareView struct {
	Commands []card.Command
	Keys     []connectx.KeyContext
	Agreed   []uint32
}

func viewFirmware(t *testing.T, keys ...uint32) (view firmwareView) {
	report := stage.CardReport(t)
	// The driver makes keys ahead of time and on its own, so those are compared by their bits.
	view.Commands = slices.DeleteFunc(report.Commands, func(c card.Command) bool { return c.Settings == "" })
	for i, name := range keys {
		key := report.Keys[name]
		key.Variant, key.Domain = 0, 0
		key.Base = 0 // a key with pages has none, and keeps that of its first use
		if i == 0 {
			key.Start, key.PageShift = 0, 0 // where the heap has put it
		}
		view.Keys = append(view.Keys, key)
	}
	for _, qp := range report.QPs {
		if qp.ECE != 0 {
			view.Agreed = append(view.Agreed, qp.ECE)
		}
	}
	return view
}

func TestTheFirmwareSeesWhatRDMACoreWouldCause(t *testing.T) {
	d := rdmatest.MLX5(t)
	dmabuf, memory := stage.DMABuf(t, 2*featureSize)
	e := newRpingEnd(t)
	arrived := func(letter byte) {
		if !bytes.Equal(memory[featureOffset:][:featureSize], bytes.Repeat([]byte{letter}, featureSize)) {
			t.Fatalf("the dma-buf is not full of %c", letter)
		}
	}
	// The driver makes some queues of its own for the first dma-buf.
	featuresInC(e, d, dmabuf)
	theirs := featuresInC(e, d, dmabuf)
	arrived('C')
	ours := featuresInGo(e, d, dmabuf)
	arrived('G')
	if diff := cmp.Diff(theirs, ours); diff != "" {
		t.Errorf("-rdma-core +Verbena:\n%s", diff)
	}
	moderated := slices.Contains(ours.Commands, card.Command{Opcode: ifc.OpModifyCq, Settings: "count 8, period 100"})
	if !moderated || !ours.Keys[0].RelaxedWrites || !ours.Keys[1].RelaxedReads || !slices.Equal(ours.Agreed, []uint32{card.ECE, card.ECE}) {
		t.Errorf("a feature is missing from %+v", ours)
	}
}

func featuresInC(e *rpingEnd, d *rdmatest.Device, dmabuf *os.File) firmwareView {
	program := exec.CommandContext(e.ctx, stage.CC(e.t, "-O2", "../peers/features.c", "-lrdmacm", "-libverbs"), d.Addr.String())
	program.ExtraFiles, program.Stderr = []*os.File{dmabuf}, e.t.Output()
	input, err := program.StdinPipe()
	e.ok(err)
	output, err := program.StdoutPipe()
	e.ok(err)
	stage.CardReport(e.t)
	e.ok(program.Start())
	var source, target uint32
	_, err = fmt.Fscan(output, &source, &target)
	e.ok(err)
	view := viewFirmware(e.t, source, target)
	e.ok(input.Close())
	e.ok(program.Wait())
	return view
}

func featuresInGo(e *rpingEnd, d *rdmatest.Device, dmabuf *os.File) firmwareView {
	stage.CardReport(e.t)
	device, err := uverbs.Open(d.Name)
	e.ok(err)
	defer device.Close()
	config := &rdmacm.Config{Device: device}
	listener, err := rdmacm.Listen(e.ctx, netip.AddrPortFrom(d.Addr, 0).String(), config)
	e.ok(err)
	defer listener.Close()
	pd, err := device.AllocPD()
	e.ok(err)
	const access = uverbs.RemoteWrite | uverbs.RelaxedOrdering
	source, err := pd.Register(bytes.Repeat([]byte{'G'}, featureSize), access)
	e.ok(err)
	target, err := pd.RegisterDMABuf(uverbs.DMABuf{FD: int(dmabuf.Fd()), Offset: featureOffset, Len: featureSize, Addr: featureAddr}, access)
	e.ok(err)

	addQueues := func(conn *rdmacm.Conn) (qp *uverbs.QP, err error) {
		cq, err := device.CreateCQ(uverbs.CQConfig{Depth: 2 * featureDepth, Timestamps: true})
		if err == nil {
			err = cq.Moderate(8, 100*time.Microsecond)
		}
		if err != nil {
			return nil, err
		}
		return conn.CreateQP(pd, uverbs.QPConfig{SendCQ: cq, SendDepth: featureDepth, RecvDepth: featureDepth})
	}
	serving, stop := context.WithCancel(e.ctx)
	served := make(chan error, 1)
	go func() {
		conn, err := listener.Accept(serving)
		if err == nil {
			if _, err = addQueues(conn); err == nil {
				err = conn.Accept(serving, rdmacm.Params{})
			}
			<-serving.Done()
			_ = conn.Close()
		}
		served <- err
	}()
	defer func() { stop(); <-served }()
	conn, err := rdmacm.Dial(e.ctx, listener.Addr().String(), config, func(conn *rdmacm.Conn) (_ rdmacm.Params, err error) {
		e.qp, err = addQueues(conn)
		return rdmacm.Params{}, err
	})
	e.ok(err)
	defer conn.Close()
	e.cq, e.mr = e.qp.Config().SendCQ, source
	e.post(uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Signaled, RemoteAddr: target.Addr(), RKey: target.RKey()}, source.Bytes())
	e.await(uverbs.OpWrite)
	return viewFirmware(e.t, source.RKey(), target.RKey())
}
