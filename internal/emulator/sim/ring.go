package sim

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// queueMemory is what a queue has pinned: its ring, and the page of its doorbell record.
type queueMemory struct {
	ring   pinned
	record []byte
	page   *recordPage
}

// recordPage is pinned once for all the records of a context that lie in it.
type recordPage struct {
	pin     pinned
	records int
}

func (m *queueMemory) forAdapter() connectx.QueueMemory {
	return connectx.QueueMemory{Ring: connectx.ContiguousRing(m.ring.bytes), Record: m.record}
}

func (ctx *context) pinQueue(ringAddress uint64, size int, recordAddress uint64, written bool) (m queueMemory, err error) {
	k := ctx.kernel
	if recordAddress%connectx.RecordSize != 0 {
		return m, syscall.EINVAL
	}
	if size > 0 {
		if m.ring, err = k.pin(ringAddress, uint64(size), written); err != nil {
			return m, err
		}
	}
	if m.page, err = ctx.pinRecordPage(recordAddress); err != nil {
		k.unpin(&m.ring)
		return m, err
	}
	m.record = m.page.pin.bytes[recordAddress%uint64(k.config.PageSize):][:connectx.RecordSize]
	if !k.config.ForeignRings && (size > 0 && m.ring.mapping == nil || m.page.pin.mapping == nil) {
		k.fabric.Violate(connectx.BadPlacement, 0, "the ring at %#x or its record is not in mapped memory", ringAddress)
	}
	return m, nil
}

func (ctx *context) pinRecordPage(address uint64) (*recordPage, error) {
	pageSize := uint64(ctx.kernel.config.PageSize)
	start := address / pageSize * pageSize
	page := ctx.recordPages[start]
	if page == nil {
		pin, err := ctx.kernel.pin(start, pageSize, false)
		if err != nil {
			return nil, err
		}
		page = &recordPage{pin: pin}
		ctx.recordPages[start] = page
	}
	page.records++
	return page, nil
}

func (ctx *context) unpinQueue(m *queueMemory) {
	ctx.kernel.unpin(&m.ring)
	if m.page.records--; m.page.records == 0 {
		delete(ctx.recordPages, uint64(extent.Of(m.page.pin.bytes).Start))
		ctx.kernel.unpin(&m.page.pin)
	}
}
