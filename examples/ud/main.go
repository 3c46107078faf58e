// Ud sends one unreliable datagram to a server, which answers whoever sent it.
//
//	ud -listen      on one host
//	ud HOST         on the other
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/verbena-rdma/verbena/examples/internal/meet"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	qkey        = 0x11111111
	mostPayload = 64
	// Nothing resends a datagram that is lost, so a wait for one needs an end.
	runLimit = time.Minute
)

type socket struct {
	cq    *uverbs.CQ
	qp    *uverbs.QP
	inbox *uverbs.MR
}

func main() { meet.Main(datagrams) }

func datagrams(ctx context.Context, device *uverbs.Device, peer *meet.Peer, out io.Writer) error {
	s, err := newSocket(device)
	if err != nil {
		return err
	}
	ours, err := s.qp.Init(&uverbs.InitConfig{Peer: peer.IP, QKey: qkey})
	if err != nil {
		return err
	}
	if _, err := s.qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{s.inbox.SGE(s.inbox.Bytes())}}}); err != nil {
		return err
	}
	var theirs uverbs.Endpoint
	if err := peer.Swap(ours, &theirs); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, runLimit)
	defer cancel()
	if peer.Server {
		err = s.answer(ctx, out)
	} else {
		err = s.ask(ctx, theirs, out)
	}
	if err != nil {
		return err
	}
	return peer.Sync()
}

func newSocket(device *uverbs.Device) (*socket, error) {
	pd, err := device.AllocPD()
	if err != nil {
		return nil, err
	}
	s := new(socket)
	// Each datagram arrives behind its routing header.
	if s.inbox, err = pd.Register(make([]byte, uverbs.GRHSize+mostPayload), uverbs.LocalWrite); err != nil {
		return nil, err
	}
	if s.cq, err = device.CreateCQ(uverbs.CQConfig{}); err != nil {
		return nil, err
	}
	s.qp, err = pd.CreateQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: s.cq, MaxInline: mostPayload})
	return s, err
}

func (s *socket) ask(ctx context.Context, server uverbs.Endpoint, out io.Writer) error {
	path, err := s.qp.PathTo(server)
	if err != nil {
		return err
	}
	if err := s.send(path, server.QPNum, []byte("is anybody there?")); err != nil {
		return err
	}
	_, _, err = s.receive(ctx, out)
	return err
}

func (s *socket) answer(ctx context.Context, out io.Writer) error {
	question, completion, err := s.receive(ctx, out)
	if err != nil {
		return err
	}
	path, err := s.qp.PD().Device().ReplyPath(0, completion, s.inbox.Bytes())
	if err != nil {
		return err
	}
	return s.send(path, completion.SourceQP, bytes.ToUpper(question))
}

func (s *socket) send(path uverbs.AHAttr, qpNum uint32, payload []byte) error {
	// A real program keeps one handle for each peer.
	ah, err := s.qp.PD().CreateAH(path)
	if err != nil {
		return err
	}
	_, err = s.qp.PostSend([]uverbs.SendWR{{Op: uverbs.OpSend, Inline: payload, To: ah.Destination(qpNum, qkey)}})
	return err
}

// receive relies on sends that are not signalled: only failures complete.
func (s *socket) receive(ctx context.Context, out io.Writer) ([]byte, *uverbs.Completion, error) {
	var done [1]uverbs.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return nil, nil, err
	}
	if err := done[0].Err(); err != nil {
		return nil, nil, err
	}
	payload := s.inbox.Bytes()[uverbs.GRHSize:done[0].Len]
	_, err := fmt.Fprintf(out, "received %q\n", payload)
	return payload, &done[0], err
}
