package mlx5

import (
	"math/bits"
	"runtime"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// QP is a queue pair. It belongs to the owner of its CQs.
type QP struct {
	send sendQueue
	recv recvQueue

	num uint32
	// key is what names the queue pair in a completion.
	key uint32
	// listing is the key's word, with besideKey set, while the pairTable has the queue pair. Or 0.
	listing   atomic.Uint32
	transport provider.Transport
	srq       *SRQ
	// plainReceives says that they are neither shared nor datagrams.
	plainReceives bool
	hook          sys.DoorbellHook

	caps           provider.Caps
	context        *context
	memory         *placement
	sendCQ, recvCQ *CQ
	eceOptions     uint32
}

func (c *context) CreateQP(spec provider.QPSpec, create provider.QPCommand) (provider.QP, error) {
	shape, err := c.limits.plan(&spec)
	if err != nil {
		return nil, err
	}
	q := &QP{key: noPair, transport: spec.Transport, hook: c.hook, caps: shape.caps, context: c}
	q.sendCQ, q.recvCQ = ringOf(spec.SendCQ), ringOf(spec.RecvCQ)
	q.srq, _ = spec.SRQ.(*SRQ)
	q.plainReceives = q.srq == nil && q.transport != provider.UD
	if c.namesByIndex {
		if q.key, err = c.pairs.reserve(); err != nil {
			return nil, err
		}
	}
	if q.memory, err = c.memory.place(shape.size()); err != nil {
		return nil, err
	}
	bell := c.registers.take()
	// Scatter to CQE stays off, so the adapter itself fills every buffer.
	request := abi.Mlx5IbCreateQp{
		BufAddr:    q.memory.ringAddress(),
		DbAddr:     q.memory.recordAddress(),
		SqWqeCount: uint32(shape.sendBlocks),
		RqWqeCount: uint32(shape.caps.RecvDepth),
		RqWqeShift: uint32(bits.Len(uint(shape.recvStride / 2))),
		Flags:      abi.MLX5_QP_FLAG_UAR_PAGE_INDEX,
		Uidx:       q.key,
		BfregIndex: bell.uar,
	}
	if c.hasECE {
		request.EceOptions = eceVersion1
	}
	var response abi.Mlx5IbCreateQpResp
	if q.num, _, err = create(shape.caps, abi.Bytes(&request), abi.Bytes(&response)); err != nil {
		c.registers.give(bell)
		return nil, q.memory.abandon(err)
	}
	q.eceOptions = response.EceOptions
	if !c.namesByIndex {
		q.key = q.num
	}
	q.send.init(q, &shape, bell, spec.SignalAll)
	q.recv.init(q.memory, &shape)
	c.pairs.add(q)
	return q, nil
}

// SendGate stands before PostSend. A post never reaches the kernel, so nothing
// else would refuse one before the queue pair is ready.
func (q *QP) SendGate() *provider.Gate { return &q.send.gate }

// RecvGate stands before PostRecv.
func (q *QP) RecvGate() *provider.Gate { return &q.recv.gate }

// Caps returns the sizes that were granted.
func (q *QP) Caps() provider.Caps { return q.caps }

// Reset empties both rings, as the adapter has: it counts from 0 again.
func (q *QP) Reset() {
	q.forgetCompletions()
	q.send.head, q.send.tail, q.send.bell.count, q.recv.head, q.recv.tail = 0, 0, 0, 0, 0
	*(*[recordSize]byte)(q.memory.record) = [recordSize]byte{}
	runtime.KeepAlive(q)
}

// Release frees the rings of a queue pair that the kernel has destroyed.
func (q *QP) Release() error {
	q.forgetCompletions()
	q.context.pairs.remove(q)
	q.context.registers.give(q.send.bell.register)
	return q.memory.release()
}

func (q *QP) forgetCompletions() {
	if q.srq != nil {
		q.srq.mu.Lock()
		defer q.srq.mu.Unlock()
	}
	q.recvCQ.forget(q)
	if q.sendCQ != q.recvCQ {
		q.sendCQ.forget(q)
	}
}
