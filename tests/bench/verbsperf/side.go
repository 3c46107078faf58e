package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

// receiveDepth is perftest's.
const receiveDepth = 512

// side is one end of the connection.
type side struct {
	test
	conn           *rdmacm.Conn
	qp             *uverbs.QP
	sendCQ, recvCQ *uverbs.CQ
	out, in        []byte

	request     [1]uverbs.SendWR
	receive     [1]uverbs.RecvWR
	completions [16]uverbs.Completion
}

func (s *side) connect(address string) (err error) {
	if s.serve {
		err = s.accept(address)
	} else {
		_, err = rdmacm.Dial(context.Background(), address, nil, s.prepare)
	}
	if err != nil {
		return err
	}
	inbox := s.conn.Peer().PrivateData
	s.request[0].RemoteAddr, s.request[0].RKey = binary.BigEndian.Uint64(inbox), binary.BigEndian.Uint32(inbox[8:])
	return nil
}

func (s *side) accept(address string) error {
	ctx := context.Background()
	listener, err := rdmacm.Listen(ctx, address, nil)
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Println("listening on", listener.Addr())
	conn, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	params, err := s.prepare(conn)
	if err != nil {
		return err
	}
	return conn.Accept(ctx, params)
}

// prepare makes the queues, and tells the peer where the inbox is.
func (s *side) prepare(conn *rdmacm.Conn) (params rdmacm.Params, err error) {
	s.conn = conn
	pd, err := conn.Device().AllocPD()
	if err != nil {
		return params, err
	}
	half := max(s.size, 4096)
	memory := make([]byte, 2*half)
	mr, err := pd.Register(memory, uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RemoteRead)
	if err != nil {
		return params, err
	}
	s.out, s.in = memory[:s.size], memory[half:][:s.size]
	s.receive[0].SGEs = []uverbs.SGE{mr.SGE(s.in)}
	s.request[0] = uverbs.SendWR{Op: s.op, Flags: uverbs.Signaled, SGEs: []uverbs.SGE{mr.SGE(s.out)}}
	if s.inline {
		s.request[0].SGEs, s.request[0].Inline = nil, s.out
	}
	if s.sendCQ, err = conn.Device().CreateCQ(uverbs.CQConfig{Depth: s.depth}); err != nil {
		return params, err
	}
	if s.recvCQ, err = conn.Device().CreateCQ(uverbs.CQConfig{Depth: receiveDepth}); err != nil {
		return params, err
	}
	s.qp, err = conn.CreateQP(pd, uverbs.QPConfig{
		SendCQ: s.sendCQ, RecvCQ: s.recvCQ, SendDepth: s.depth, RecvDepth: receiveDepth, MaxInline: len(s.request[0].Inline),
	})
	for i := 0; i < receiveDepth && s.op == uverbs.OpSend && err == nil; i++ {
		_, err = s.qp.PostRecv(s.receive[:])
	}
	params.PrivateData = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, mr.SGE(s.in).Addr), mr.RKey())
	return params, err
}
