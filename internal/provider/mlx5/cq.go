package mlx5

import (
	"math"
	"math/bits"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

// maxCQEntries keeps the 24-bit consumer index unambiguous.
const maxCQEntries = 1 << 22

// The word that arms a CQ holds its consumer index and these.
const (
	armSolicited     = 1 << 24
	armSequenceShift = 28
	armSequenceMask  = 3
)

// CQ is a completion queue. It has one owner.
//
// Nothing here can stop the adapter from overrunning it: the owner makes it
// deep enough for all that its queue pairs can have outstanding.
type CQ struct {
	gate     provider.Gate
	ring     unsafe.Pointer
	consumer uint32
	// mask is one less than the number of entries.
	mask uint32
	// toOwnerBit is the factor that moves the lowest bit of an index's lap to ownerBit.
	toOwnerBit uint32
	record     *uint32
	// keyOffset is where an entry names its queue pair.
	keyOffset uintptr
	// recent is the queue pair of the latest entry, which is likely to be that of the next.
	recent  *QP
	context *context

	num uint32
	// events counts those that were read. The adapter ignores a request to arm
	// that does not carry the present count.
	events  atomic.Uint32
	armWord uint64
	bell    doorbell
	memory  *placement
}

func (c *context) CreateCQ(depth int, create provider.CQCommand) (provider.CQ, error) {
	cq, err := c.createCQ(depth, create)
	if err != nil {
		return nil, err
	}
	return cq, nil
}

func (c *context) createCQ(depth int, create provider.CQCommand) (*CQ, error) {
	if depth >= maxCQEntries {
		return nil, tooLarge("Depth", depth, maxCQEntries-1)
	}
	entries := powerOfTwo(max(depth, 1) + 1)
	memory, err := c.memory.place(entries * cqeSize)
	if err != nil {
		return nil, err
	}
	cq := &CQ{ring: memory.ring.Base(), mask: uint32(entries - 1), toOwnerBit: uint32(ownerBit / entries), record: memory.word(recordConsumer), keyOffset: cqeQP, recent: &unlisted, context: c, memory: memory}
	if c.namesByIndex {
		cq.keyOffset = cqeUserIndex
	}
	cq.bell = doorbell{register: register{address: c.registers.cqDoorbell}, record: memory.word(recordArm), source: unsafe.Pointer(&cq.armWord)}
	// Zeros would read as a ring full of completions.
	for i := range entries {
		memory.ring.Bytes()[i*cqeSize+cqeKindAndOwner] = cqeInvalid << 4
	}
	request := abi.Mlx5IbCreateCq{BufAddr: memory.ringAddress(), DbAddr: memory.recordAddress(), CqeSize: cqeSize}
	var wideUAR ioctl.Attr
	if uar := c.registers.shared.uar; uar <= math.MaxUint16 {
		request.Flags, request.UarPageIndex = abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, uint16(uar)
	} else {
		wideUAR = ioctl.Uint32(abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX, uar)
	}
	var response abi.Mlx5IbCreateCqResp
	// The kernel adds one and rounds up: asked for all the entries, it would
	// pin and fill twice the ring.
	if err := create(entries-1, abi.Bytes(&request), abi.Bytes(&response), wideUAR); err != nil {
		return nil, memory.abandon(err)
	}
	cq.num = response.Cqn
	return cq, nil
}

// Gate stands before Poll.
func (c *CQ) Gate() *provider.Gate { return &c.gate }

// Depth is the number of completions that fit.
func (c *CQ) Depth() int { return int(c.mask) }

// Release frees the ring of a queue that the kernel has destroyed.
func (c *CQ) Release() error { return c.memory.release() }

// Notified counts an event.
func (c *CQ) Notified() { c.events.Add(1) }

// Arm asks for an event at the next completion. The caller polls once more
// before it sleeps.
func (c *CQ) Arm(solicitedOnly bool) bool {
	request := c.events.Load()&armSequenceMask<<armSequenceShift | c.consumer&max24
	if solicitedOnly {
		request |= armSolicited
	}
	c.armWord = bits.ReverseBytes64(join(request, c.num))
	c.bell.count = request
	ring(&c.bell, 0)
	if hook := c.context.hook; hook != nil {
		hook(c.bell.address, c.num)
	}
	runtime.KeepAlive(c)
	return true
}

// forget strikes out the completions of a queue pair that the adapter has
// stopped, so that Poll skips them, and frees the shared receives among them.
// The caller holds the lock of the queue pair's SRQ, if it has one.
//
// The owner may be polling meanwhile. So forget learns the owner's place from
// the doorbell record, and swaps each key atomically: once the owner has passed
// an entry, the adapter may write another queue pair's there.
func (c *CQ) forget(q *QP) {
	if c.gate.IsShut() {
		return
	}
	start := c.published()
	for left := c.written(start); left > 0; left-- {
		index := start + left - 1
		entry := c.entry(index)
		last := lastWord(entry)
		fenceLoads()
		key := (*uint32)(unsafe.Add(entry, c.keyOffset))
		old := atomic.LoadUint32(key)
		if !c.isWritten(last, index) || bits.ReverseBytes32(old)&max24 != q.key {
			continue
		}
		if atomic.CompareAndSwapUint32(key, old, old|bits.ReverseBytes32(noPair)) && q.srq != nil && isReceive(kindOf(last)) {
			q.srq.retire(counterOf(last))
		}
	}
	runtime.KeepAlive(c)
}

// written counts the entries from start on that are or were ready, within one lap.
func (c *CQ) written(start uint32) (count uint32) {
	for count <= c.mask && (c.isWritten(lastWord(c.entry(start+count)), start+count) || (c.published()-start)&max24 > count) {
		count++
	}
	return count
}

func (c *CQ) published() uint32 { return bits.ReverseBytes32(atomic.LoadUint32(c.record)) }

// publish lets the adapter reuse the entries before the consumer index.
func (c *CQ) publish() {
	fenceLoads()
	*c.record = bits.ReverseBytes32(c.consumer & max24)
}
