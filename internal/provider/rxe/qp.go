package rxe

import (
	"errors"
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

type queuePair struct {
	sendGate provider.Gate
	send     ring
	recv     receiveQueue

	context *context
	spec    provider.QPSpec // with the granted Caps
	number  uint32

	// rxe flushes receives only on its way into the error state, where a card
	// also flushes later ones. While mayHaveFailed is set, we ask for that.
	mayHaveFailed atomic.Bool
	cause         cause
	reads         readCheck
	boundWindows  atomic.Int32
}

func (c *context) CreateQP(spec provider.QPSpec, create provider.QPCommand) (provider.QP, error) {
	var response abi.RxeCreateQpResp
	number, granted, err := create(spec.Caps, nil, abi.Bytes(&response))
	if err != nil {
		return nil, err
	}
	payload := max(uintptr(granted.SendSGEs)*sgeSize, uintptr(granted.MaxInline))
	qp := &queuePair{context: c, spec: spec, number: number}
	if qp.send, err = c.mapRing(response.SqMi, sendSize+payload); err != nil {
		return nil, err
	}
	if spec.SRQ == nil {
		if err := qp.recv.open(c, response.RqMi, granted.RecvSGEs); err != nil {
			_ = qp.send.mapping.Release()
			return nil, err
		}
	}
	granted.SendDepth, granted.RecvDepth = qp.send.capacity(), qp.recv.capacity()
	// Linux 6.1 reports 8 MiB for its ports, but carries as much as later ones.
	granted.MaxMessage = math.MaxInt32
	qp.spec.Caps = granted
	c.qps.Store(number, qp)
	return qp, nil
}

func (qp *queuePair) SendGate() *provider.Gate { return &qp.sendGate }
func (qp *queuePair) RecvGate() *provider.Gate { return &qp.recv.gate }
func (qp *queuePair) Caps() provider.Caps      { return qp.spec.Caps }
func (qp *queuePair) Failing()                 { qp.mayHaveFailed.Store(true) }

func (qp *queuePair) PostRecv(first *work.RecvWR, count int) (int, error) {
	n, err := qp.recv.post(unsafe.Slice(first, count))
	if n > 0 && qp.mayHaveFailed.Load() {
		qp.spec.Kernel.Flush()
	}
	return n, err
}

// Reset leaves the indices alone: the kernel has consumed what was posted.
func (qp *queuePair) Reset() {
	qp.mayHaveFailed.Store(false)
	qp.cause, qp.reads = cause{}, readCheck{checked: qp.send.next}
	for _, cq := range qp.forgetCompletions() {
		cq.dropGone()
	}
}

func (qp *queuePair) forgetCompletions() [2]*completionQueue {
	queues := [...]*completionQueue{qp.spec.SendCQ.(*completionQueue), qp.spec.RecvCQ.(*completionQueue)}
	for _, cq := range queues {
		cq.forget(qp.number)
	}
	return queues
}

func (qp *queuePair) Release() error {
	qp.context.qps.CompareAndDelete(qp.number, qp)
	qp.forgetCompletions()
	return errors.Join(qp.send.mapping.Release(), qp.recv.mapping.Release())
}
