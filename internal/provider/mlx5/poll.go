package mlx5

import (
	"math/bits"
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// Poll reports the completions that are ready.
func (c *CQ) Poll(into *work.Completion, room int) (int, error) {
	if c.gate.IsShut() {
		return 0, c.gate.Err()
	}
	filled := 0
	for filled < room {
		entry := c.entry(c.consumer)
		last := lastWord(entry)
		if !c.isWritten(last, c.consumer) {
			break
		}
		fenceLoads()
		c.consumer++
		q := c.recent
		if key := *(*uint32)(unsafe.Add(entry, c.keyOffset)); !q.isListedAs(key) {
			if q = c.context.pairs.find(bits.ReverseBytes32(key)); q == nil {
				c.publish()
				continue
			}
			c.recent = q
		}
		out := nth(into, filled)
		*out = work.Completion{QPNum: q.num}
		switch kind, counter := kindOf(last), counterOf(last); {
		case kind == cqeSent:
			switch out.Op = q.send.retire(counter, out); {
			case out.Op < work.OpRead: // sends and writes have no length
			case out.Op == work.OpRead:
				out.Len = load32(entry, cqeByteCount)
			case out.Op <= work.OpFetchAdd:
				out.Len = provider.AtomicSize
			}
		case kind <= cqeRecvInvalidate && q.plainReceives:
			q.recv.retire(counter, out)
			decodeReceipt(entry, kind, out)
		case !c.decodeOther(q, entry, last, out):
			c.publish()
			continue
		}
		filled++
	}
	if filled == 0 {
		runtime.KeepAlive(c)
		return 0, nil
	}
	c.publish()
	sys.RaceAcquire()
	if c.gate.IsShut() {
		return 0, c.gate.Err()
	}
	return filled, nil
}

func (r *recvQueue) retire(counter uint16, out *work.Completion) {
	r.tail, out.ID = counter+1, *r.ids.at(counter)
}

// decodeOther handles failures, datagrams and shared receives. It returns
// false for an entry that reports no request.
func (c *CQ) decodeOther(q *QP, entry unsafe.Pointer, last uint32, out *work.Completion) bool {
	kind := kindOf(last)
	switch {
	case kind == cqeSendError || kind == cqeRecvError:
		decodeFailure(entry, out)
	case kind <= cqeRecvInvalidate:
		decodeReceipt(entry, kind, out)
		if q.transport == provider.UD {
			decodeSender(entry, out)
		}
	default:
		return false
	}
	switch {
	case !isReceive(kind):
		q.send.retire(counterOf(last), out)
	case q.srq == nil:
		q.recv.retire(counterOf(last), out)
	default:
		return c.retireShared(q, entry, counterOf(last), out)
	}
	return true
}

// retireShared races with forget for the entry, and the SRQ's lock decides:
// either the key is already struck out, or forget will begin after this entry.
func (c *CQ) retireShared(q *QP, entry unsafe.Pointer, index uint16, out *work.Completion) bool {
	q.srq.mu.Lock()
	defer q.srq.mu.Unlock()
	if load32(entry, c.keyOffset)&max24 != q.key {
		return false
	}
	out.ID = q.srq.retire(index)
	c.publish()
	return true
}
