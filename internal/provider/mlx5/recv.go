package mlx5

import (
	"math/bits"
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// endOfList is the key that ends a receive with fewer buffers than its room.
const endOfList = 0x100

// recvQueue is a ring of entries that hold only data segments.
type recvQueue struct {
	gate              provider.Gate
	head, tail, depth uint16
	ring              unsafe.Pointer
	room              uintptr // segments in an entry
	record            *uint32
	ids               table[uint64]
}

func (r *recvQueue) init(memory *placement, shape *geometry) {
	r.depth, r.room = uint16(shape.caps.RecvDepth), uintptr(shape.caps.RecvSGEs)
	r.ring, r.record = memory.ring.Base(), memory.word(recordRecvCount)
	r.ids = newTable[uint64](max(shape.caps.RecvDepth, 1))
}

// PostRecv publishes requests up to the first that is refused.
func (q *QP) PostRecv(requests []work.RecvWR) (posted int, err error) {
	r := &q.recv
	if r.gate.IsShut() {
		return 0, r.gate.Err()
	}
	for ; posted < len(requests); posted++ {
		if r.head-r.tail >= r.depth {
			err = provider.ErrQueueFull
			break
		}
		wr := &requests[posted]
		entry := unsafe.Add(r.ring, uintptr(r.head&r.ids.mask)*r.room*segmentSize)
		if len(wr.SGEs) == 1 && wr.SGEs[0].Len-1 < work.MaxSGELen {
			(*segment)(entry).setData(&wr.SGEs[0])
			endList(entry, 1, r.room)
		} else if err = writeList(entry, wr.SGEs, r.room); err != nil {
			break
		}
		*r.ids.at(r.head) = wr.ID
		r.head++
	}
	publishReceives(r.record, r.head)
	runtime.KeepAlive(q)
	return posted, err
}

// writeList fills an entry that has room for so many segments.
func writeList(entry unsafe.Pointer, list []work.SGE, room uintptr) error {
	if err := provider.CheckSGEs(list, int(room)); err != nil {
		return err
	}
	var used uintptr
	for i := range list {
		if list[i].Len != 0 {
			(*segment)(unsafe.Add(entry, used*segmentSize)).setData(&list[i])
			used++
		}
	}
	endList(entry, used, room)
	return nil
}

func endList(entry unsafe.Pointer, used, room uintptr) {
	if used < room {
		(*segment)(unsafe.Add(entry, used*segmentSize)).set(join(0, endOfList), 0)
	}
}

// publishReceives rings no register: the adapter reads the record when a
// message arrives.
func publishReceives(record *uint32, count uint16) {
	sys.RaceRelease()
	fenceStores()
	*record = bits.ReverseBytes32(uint32(count))
}
