package sim

import (
	"slices"
	"syscall"
)

// queueMemory is what a queue has pinned: its ring, and its doorbell record.
type queueMemory struct {
	ring   pinned
	record record
}

type record struct {
	bytes []byte
	page  *recordPage
}

// recordPage is pinned once for all the records of a context that lie in it.
type recordPage struct {
	pin   pinned
	lines map[uint64]int // records, by cache line
}

// pinQueue pins a ring, and a record of which the queue uses recordWords.
func (ctx *context) pinQueue(ringAddress uint64, size int, recordAddress uint64, recordWords int) (m queueMemory, err error) {
	k := ctx.kernel
	if ringAddress%blockSize != 0 || recordAddress%recordSize != 0 {
		return m, syscall.EINVAL
	}
	if size > 0 {
		if m.ring, err = k.pin(ringAddress, uint64(size)); err != nil {
			return m, err
		}
	}
	if m.record, err = ctx.pinRecord(recordAddress, recordWords); err != nil {
		k.unpin(&m.ring)
		return m, err
	}
	if ringAddress%uint64(k.config.PageSize) != 0 {
		k.violate(BadPlacement, 0, "the ring at %#x does not start a page", ringAddress)
	}
	if !k.config.ForeignRings && (size > 0 && m.ring.mapping == nil || m.record.page.pin.mapping == nil) {
		k.violate(BadPlacement, 0, "the ring at %#x or its record is not in mapped memory", ringAddress)
	}
	return m, nil
}

func (ctx *context) pinRecord(address uint64, words int) (record, error) {
	k := ctx.kernel
	pageSize := uint64(k.config.PageSize)
	page := ctx.recordPages[address/pageSize]
	if page == nil {
		pin, err := k.pin(address/pageSize*pageSize, pageSize)
		if err != nil {
			return record{}, err
		}
		page = &recordPage{pin: pin, lines: make(map[uint64]int)}
		ctx.recordPages[address/pageSize] = page
	}
	if page.lines[address/cacheLine]++; page.lines[address/cacheLine] > 1 {
		k.violate(BadPlacement, 0, "the record at %#x shares its cache line", address)
	}
	r := record{page.pin.bytes[address%pageSize:][:recordSize], page}
	if slices.Max(r.bytes[:4*words]) != 0 {
		k.violate(BadPlacement, 0, "the record at %#x starts as % x", address, r.bytes)
	}
	return r, nil
}

func (ctx *context) unpinQueue(m *queueMemory) {
	k, page, address := ctx.kernel, m.record.page, uint64(spanOf(m.record.bytes).start)
	k.unpin(&m.ring)
	if page.lines[address/cacheLine]--; page.lines[address/cacheLine] == 0 {
		delete(page.lines, address/cacheLine)
	}
	if len(page.lines) == 0 {
		delete(ctx.recordPages, address/uint64(k.config.PageSize))
		k.unpin(&page.pin)
	}
}
