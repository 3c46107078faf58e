package mlx5

import (
	"cmp"
	"math/bits"
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// endOfList ends a receive with fewer buffers than its room. It has the key 0x100.
var endOfList = segment{bits.ReverseBytes64(join(0, 0x100))}

// recvQueue is a ring of entries that hold only data segments.
type recvQueue struct {
	gate              provider.Gate
	head, tail, depth uint16
	ring              unsafe.Pointer
	stride            uintptr
	record            *uint32
	ids               table[uint64]
}

func (r *recvQueue) init(memory *placement, shape *geometry) {
	r.depth, r.stride = uint16(shape.caps.RecvDepth), uintptr(shape.recvStride)
	r.ring, r.record = memory.ring.Base(), memory.word(recordRecvCount)
	r.ids = newTable[uint64](max(shape.caps.RecvDepth, 1))
}

// PostRecv publishes requests up to the first that is refused.
func (q *QP) PostRecv(first *work.RecvWR, count int) (int, error) {
	r := &q.recv
	if r.gate.IsShut() {
		return 0, r.gate.Err()
	}
	head := r.head
	for i := range count {
		wr := nth(first, i)
		sges := wr.SGEs
		if head-r.tail >= r.depth || len(sges) != 1 || int32(sges[0].Len) <= 0 {
			r.head = head
			return q.postLists(unsafe.Slice(first, count), i)
		}
		entry := r.claim(head, wr.ID)
		(*segment)(entry).setData(&sges[0])
		endList(entry, segmentSize, r.stride)
		head++
	}
	r.head = head
	publishReceives(r.record, head)
	runtime.KeepAlive(q)
	return count, nil
}

// postLists goes on from the first request that has other than one buffer, or
// no room. Calls in PostRecv's own loop would slow every receive.
func (q *QP) postLists(requests []work.RecvWR, posted int) (_ int, err error) {
	r := &q.recv
	for ; posted < len(requests); posted++ {
		wr := &requests[posted]
		if r.head-r.tail >= r.depth || !writeList(r.claim(r.head, wr.ID), wr.SGEs, r.stride) {
			err = refuseReceive(wr, &q.caps)
			break
		}
		r.head++
	}
	publishReceives(r.record, r.head)
	runtime.KeepAlive(q)
	return posted, err
}

// claim notes a request's ID, and returns its entry.
func (r *recvQueue) claim(counter uint16, id uint64) unsafe.Pointer {
	index := int(counter) & r.ids.mask
	*nth(r.ids.first, index) = id
	return unsafe.Add(r.ring, uintptr(index)*r.stride)
}

// refuseReceive explains why a receive was not taken.
func refuseReceive(wr *work.RecvWR, caps *provider.Caps) error {
	return cmp.Or(provider.CheckSGEs(wr.SGEs, caps.RecvSGEs), provider.ErrQueueFull)
}

// writeList fills room bytes of an entry, if provider.CheckSGEs allows the list.
func writeList(entry unsafe.Pointer, list []work.SGE, room uintptr) (ok bool) {
	if uintptr(len(list))*segmentSize > room {
		return false
	}
	var used uintptr
	for i := range list {
		if sge := &list[i]; int32(sge.Len) > 0 {
			(*segment)(unsafe.Add(entry, used)).setData(sge)
			used += segmentSize
		} else if sge.Len != 0 {
			return false
		}
	}
	endList(entry, used, room)
	return true
}

func endList(entry unsafe.Pointer, used, room uintptr) {
	if used < room {
		*(*segment)(unsafe.Add(entry, used)) = endOfList
	}
}

// publishReceives rings no register: the adapter reads the record when a
// message arrives.
func publishReceives(record *uint32, count uint16) {
	sys.RaceRelease()
	fenceStores()
	*record = bits.ReverseBytes32(uint32(count))
}
