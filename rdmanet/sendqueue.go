package rdmanet

import (
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// sendDepth requests with wantedInline bytes fill 16 KiB on mlx5.
	sendDepth    = 51
	wantedInline = 124
	// dataDepth leaves the rest of the queue to updates and to the end of the stream.
	dataDepth   = sendDepth - 8
	signalEvery = 8
)

// sendQueue posts requests and counts them. A request's ID is its number.
type sendQueue struct {
	pair      *queues.Pair
	maxInline int

	posted, signaled, retired uint64

	request [1]uverbs.SendWR
	sge     [1]uverbs.SGE
}

// inFlight includes the requests since the last signaled one, which may have long arrived.
func (q *sendQueue) inFlight() int { return int(q.posted - q.retired) }

// fitsControl keeps one place for data that is being joined, which must always be able to go.
func (q *sendQueue) fitsControl() bool { return q.inFlight() < sendDepth-1 }

// write posts a message. Its bytes lie in mr, or are few enough to go inline.
func (q *sendQueue) write(w rsocket.Write, bytes []byte, mr *uverbs.MR, signal bool) {
	r := &q.request[0]
	r.Op, r.Imm, r.RemoteAddr, r.RKey, r.Inline, r.SGEs = uverbs.OpWriteImm, uint32(w.Message), w.Addr, w.Key, bytes, nil
	if len(bytes) > q.maxInline {
		q.sge[0] = mr.SGE(bytes)
		r.Inline, r.SGEs = nil, q.sge[:]
	}
	q.post(signal)
}

// probe needs no completion, since a failure always has one.
func (q *sendQueue) probe() {
	if q.fitsControl() {
		q.request[0] = uverbs.SendWR{Op: uverbs.OpWrite}
		q.post(false)
	}
}

func (q *sendQueue) post(signal bool) {
	q.posted++
	r := &q.request[0]
	r.ID, r.Flags = q.posted, 0
	if signal || q.posted-q.signaled >= signalEvery {
		r.Flags, q.signaled = uverbs.Signaled, q.posted
	}
	if _, err := q.pair.QP.PostSend(q.request[:]); err != nil {
		q.pair.Fail(err)
	}
}

// retire takes a completion, which stands for all earlier requests too.
func (q *sendQueue) retire(id uint64) { q.retired = max(q.retired, id) }
