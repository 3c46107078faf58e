// Onesided opens a little of the server's memory, which the client then reads,
// writes and counts in while the server's CPU does nothing.
//
//	onesided -listen      on one host
//	onesided HOST         on the other
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/examples/internal/meet"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Both sides' memory holds a counter, then text.
const (
	counterSize = 8
	memorySize  = 64
)

// offer is what one side tells the other.
type offer struct {
	Endpoint uverbs.Endpoint
	Addr     uint64
	RKey     uint32
}

type side struct {
	cq     *uverbs.CQ
	qp     *uverbs.QP
	memory *uverbs.MR
	theirs offer
}

func main() { meet.Main(oneSided) }

func oneSided(ctx context.Context, device *uverbs.Device, peer *meet.Peer, out io.Writer) error {
	// The peer needs a right from both the region and the queue pair.
	var rights uverbs.Access
	if peer.Server {
		rights = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic
	}
	s, err := newSide(device, rights)
	if err != nil {
		return err
	}
	if peer.Server {
		copy(s.text(), "hello from the server")
	}
	if err := s.connect(peer, rights); err != nil {
		return err
	}
	if !peer.Server {
		if err := s.visit(ctx, out); err != nil {
			return err
		}
		return peer.Sync()
	}
	if err := peer.Sync(); err != nil {
		return err
	}
	// Once the region is closed, its bytes are ours alone again.
	if err := s.memory.Close(); err != nil {
		return err
	}
	return s.print(out, "the client left")
}

func newSide(device *uverbs.Device, rights uverbs.Access) (*side, error) {
	pd, err := device.AllocPD()
	if err != nil {
		return nil, err
	}
	s := new(side)
	if s.memory, err = pd.Register(make([]byte, memorySize), uverbs.LocalWrite|rights); err != nil {
		return nil, err
	}
	if s.cq, err = device.CreateCQ(uverbs.CQConfig{}); err != nil {
		return nil, err
	}
	s.qp, err = pd.CreateQP(uverbs.QPConfig{SendCQ: s.cq, SignalAll: true})
	return s, err
}

func (s *side) counter() []byte { return s.memory.Bytes()[:counterSize] }
func (s *side) text() []byte    { return s.memory.Bytes()[counterSize:] }

func (s *side) print(out io.Writer, what string) error {
	_, err := fmt.Fprintf(out, "%s %q and the count %d\n", what, bytes.TrimRight(s.text(), "\x00"), binary.NativeEndian.Uint64(s.counter()))
	return err
}

func (s *side) connect(peer *meet.Peer, rights uverbs.Access) error {
	endpoint, err := s.qp.Init(&uverbs.InitConfig{Peer: peer.IP, Access: rights})
	if err != nil {
		return err
	}
	if err := peer.Swap(offer{endpoint, s.memory.Addr(), s.memory.RKey()}, &s.theirs); err != nil {
		return err
	}
	if err := s.qp.Connect(s.theirs.Endpoint); err != nil {
		return err
	}
	return peer.Sync()
}

func (s *side) visit(ctx context.Context, out io.Writer) error {
	if err := s.do(ctx, uverbs.SendWR{Op: uverbs.OpRead}, s.memory.Bytes(), 0); err != nil {
		return err
	}
	if err := s.print(out, "the server had"); err != nil {
		return err
	}
	clear(s.text())
	copy(s.text(), "hello from the client")
	if err := s.do(ctx, uverbs.SendWR{Op: uverbs.OpWrite}, s.text(), counterSize); err != nil {
		return err
	}
	return s.do(ctx, uverbs.SendWR{Op: uverbs.OpFetchAdd, Operand: 1}, s.counter(), 0)
}

// do runs one request between local and an offset in the server's memory.
func (s *side) do(ctx context.Context, request uverbs.SendWR, local []byte, offset uint64) error {
	request.SGEs = []uverbs.SGE{s.memory.SGE(local)}
	request.RemoteAddr, request.RKey = s.theirs.Addr+offset, s.theirs.RKey
	if _, err := s.qp.PostSend([]uverbs.SendWR{request}); err != nil {
		return err
	}
	var done [1]uverbs.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return err
	}
	return done[0].Err()
}
