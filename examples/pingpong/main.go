// Pingpong bounces a message between two programs over a reliable connection,
// and prints the round-trip time.
//
//	pingpong -listen      on one host
//	pingpong HOST         on the other
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/verbena-rdma/verbena/examples/internal/meet"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	rounds      = 1000
	messageSize = 8
)

func main() { meet.Main(pingPong) }

type player struct {
	cq    *uverbs.CQ
	qp    *uverbs.QP
	inbox *uverbs.MR

	// Requests and completions are the caller's memory, and can be reused.
	receive     []uverbs.RecvWR
	send        []uverbs.SendWR
	completions []uverbs.Completion
}

func pingPong(ctx context.Context, device *uverbs.Device, peer *meet.Peer, out io.Writer) error {
	p, err := newPlayer(device)
	if err != nil {
		return err
	}
	if err := p.connect(peer); err != nil {
		return err
	}
	start := time.Now()
	for round := range uint64(rounds) {
		if err := p.play(ctx, round, peer.Server); err != nil {
			return err
		}
	}
	if _, err := fmt.Fprintf(out, "%d round trips on %s, %v each\n", rounds, device.Name(), time.Since(start)/rounds); err != nil {
		return err
	}
	// The last message may still be on its way.
	return peer.Sync()
}

func newPlayer(device *uverbs.Device) (*player, error) {
	pd, err := device.AllocPD()
	if err != nil {
		return nil, err
	}
	p := &player{completions: make([]uverbs.Completion, 1)}
	if p.inbox, err = pd.Register(make([]byte, messageSize), uverbs.LocalWrite); err != nil {
		return nil, err
	}
	if p.cq, err = device.CreateCQ(uverbs.CQConfig{}); err != nil {
		return nil, err
	}
	p.receive = []uverbs.RecvWR{{SGEs: []uverbs.SGE{p.inbox.SGE(p.inbox.Bytes())}}}
	p.send = []uverbs.SendWR{{Op: uverbs.OpSend, Flags: uverbs.Signaled, Inline: make([]byte, messageSize)}}
	p.qp, err = pd.CreateQP(uverbs.QPConfig{SendCQ: p.cq, MaxInline: messageSize})
	return p, err
}

func (p *player) connect(peer *meet.Peer) error {
	ours, err := p.qp.Init(&uverbs.InitConfig{Peer: peer.IP})
	if err != nil {
		return err
	}
	// A receive is posted before its message can be sent.
	if _, err := p.qp.PostRecv(p.receive); err != nil {
		return err
	}
	var theirs uverbs.Endpoint
	if err := peer.Swap(ours, &theirs); err != nil {
		return err
	}
	if err := p.qp.Connect(theirs); err != nil {
		return err
	}
	return peer.Sync()
}

// play has the client send the round's number, and the server send it back.
func (p *player) play(ctx context.Context, round uint64, server bool) error {
	first, second := p.hit, p.await
	if server {
		first, second = second, first
	}
	if err := first(ctx, round); err != nil {
		return err
	}
	return second(ctx, round)
}

func (p *player) hit(_ context.Context, round uint64) error {
	binary.BigEndian.PutUint64(p.send[0].Inline, round)
	_, err := p.qp.PostSend(p.send)
	return err
}

func (p *player) await(ctx context.Context, round uint64) error {
	for c := &p.completions[0]; ; {
		if _, err := p.cq.Wait(ctx, p.completions); err != nil {
			return err
		}
		if err := c.Err(); err != nil {
			return err
		}
		if c.Op == uverbs.OpRecv {
			break
		}
	}
	if got := binary.BigEndian.Uint64(p.inbox.Bytes()); got != round {
		return fmt.Errorf("round %d brought the number %d", round, got)
	}
	_, err := p.qp.PostRecv(p.receive)
	return err
}
