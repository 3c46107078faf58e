package rxe

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

const headerSize = unsafe.Sizeof(abi.RxeQueueBuf{})

// ring is a queue shared with the kernel. Both indices are kept masked: it is
// empty when they are equal, so one slot always stays free.
type ring struct {
	mapping *provider.Mapping
	header  *abi.RxeQueueBuf
	// The geometry is copied, since a released ring reads as zeros.
	mask, log2Size uint32
	// next is the index that is ours to move: the producer's of a work queue,
	// the consumer's of a completion queue.
	next uint32
}

// mapRing maps a new ring, whose slots must hold at least slotSize bytes.
func (c *context) mapRing(where abi.Mminfo, slotSize uintptr) (ring, error) {
	mapping, err := c.device.MapFile(int64(where.Offset), int(where.Size), sys.ReadWrite)
	if err != nil {
		return ring{}, err
	}
	header := (*abi.RxeQueueBuf)(mapping.Base())
	r := ring{mapping: mapping, header: header, mask: header.IndexMask, log2Size: header.Log2ElemSize}
	if 1<<r.log2Size < slotSize || headerSize+uintptr(r.mask+1)<<r.log2Size > uintptr(where.Size) {
		_ = mapping.Release()
		return ring{}, fmt.Errorf("the kernel's ring has %d slots of %d bytes in %d bytes, and each must hold %d",
			r.mask+1, 1<<r.log2Size, where.Size, slotSize)
	}
	return r, nil
}

func (r *ring) capacity() int { return int(r.mask) }

func (r *ring) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(unsafe.Pointer(r.header), headerSize+uintptr(index&r.mask)<<(r.log2Size&31))
}

// room is the number of requests that a work queue can take now.
func (r *ring) room() int {
	return int((atomic.LoadUint32(&r.header.ConsumerIndex) - r.next - 1) & r.mask)
}

// produce hands the next n slots of a work queue to the kernel.
func (r *ring) produce(n int) {
	r.next = (r.next + uint32(n)) & r.mask
	sys.RaceRelease()
	atomic.StoreUint32(&r.header.ProducerIndex, r.next)
	runtime.KeepAlive(r)
}

// filled is the number of entries that wait in a completion queue.
func (r *ring) filled() int {
	n := (atomic.LoadUint32(&r.header.ProducerIndex) - r.next) & r.mask
	runtime.KeepAlive(r)
	return int(n)
}

// consume returns the next n slots of a completion queue to the kernel.
func (r *ring) consume(n int) {
	r.next = (r.next + uint32(n)) & r.mask
	atomic.StoreUint32(&r.header.ConsumerIndex, r.next)
	runtime.KeepAlive(r)
}
