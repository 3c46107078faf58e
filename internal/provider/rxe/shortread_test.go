package rxe

import (
	"slices"
	"testing"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

func ringInMemory() ring {
	const slots, log2Size = 4, 8
	memory := make([]uint64, (headerSize+slots<<log2Size)/8)
	return ring{header: (*abi.RxeQueueBuf)(unsafe.Pointer(&memory[0])), mask: slots - 1, log2Size: log2Size}
}

func TestAReadWithDataMissingIsNoSuccess(t *testing.T) {
	whole := work.SendWR{Op: work.OpRead, Flags: work.Signaled}
	short := work.SendWR{Op: work.OpRead, Flags: work.Signaled, SGEs: []work.SGE{{Len: 1}}}
	quietShort := work.SendWR{Op: work.OpRead, SGEs: short.SGEs}
	write := work.SendWR{Op: work.OpWrite, Flags: work.Signaled, SGEs: short.SGEs}
	const good, bad = work.Success, work.StatusBadResponse
	for name, test := range map[string]struct {
		requests []work.SendWR
		want     []work.Status
	}{
		"none is short":          {[]work.SendWR{whole, write, whole, write, whole}, []work.Status{good, good, good, good, good}},
		"the last is":            {[]work.SendWR{whole, write, short}, []work.Status{good, good, bad}},
		"it is unsignaled":       {[]work.SendWR{whole, quietShort, whole}, []work.Status{good, bad}},
		"its slot is used again": {[]work.SendWR{short, write, write, write, write}, []work.Status{bad, bad, bad, bad, bad}},
	} {
		cq, qp := &completionQueue{context: new(context)}, &queuePair{send: ringInMemory()}
		cq.context.qps.Store(qp.number, qp)
		for i := range test.requests {
			if qp.sendRoom() == 0 {
				t.Fatalf("%s: the queue is full", name)
			}
			if err := qp.encode((*abi.RxeSendWqe)(qp.send.slot(qp.send.next)), &test.requests[i]); err != nil {
				t.Fatal(err)
			}
			qp.send.produce(1)
			qp.send.header.ConsumerIndex = qp.send.next // the kernel moves no data
		}
		var got []work.Status
		for range test.want {
			var c work.Completion
			cq.confirm(&c)
			got = append(got, c.Status)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
