package mlx5

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
)

const minCacheLine = 64

// allocator places all memory that the adapter reads, outside the Go heap. A
// ring has whole pages to itself, so its blocks, and the key lists inside
// them, lie on 64 bytes and within a page. A doorbell record is alone in its
// cache line. It is safe for concurrent use.
//
// No record is handed out twice, since a poll that races with Close may still
// write to its old one. That also meets the kernel's rule: it finds a pinned
// record page by its address, so one in use must never be mapped anew.
type allocator struct {
	device   provider.Device
	lineSize int

	mu   sync.Mutex
	page *recordPage // has a free line, or is nil
}

// recordPage is pinned once, for as long as any of its records is live.
type recordPage struct {
	*provider.Mapping
	used, live int
}

// placement is the memory of one queue.
type placement struct {
	from   *allocator
	ring   *provider.Mapping
	page   *recordPage
	record unsafe.Pointer
	// pinned is what this queue added to the locked memory.
	pinned int64
	// others is what was pinned before it.
	others int64
}

func (a *allocator) place(ringSize int) (*placement, error) {
	pageSize := a.device.Kernel.PageSize()
	ring, err := a.device.MapAnonymous(roundUp(ringSize, pageSize))
	if err != nil {
		return nil, err
	}
	p := &placement{from: a, ring: ring, pinned: int64(len(ring.Bytes()))}

	a.mu.Lock()
	defer a.mu.Unlock()
	if a.page == nil {
		records, err := a.device.MapAnonymous(pageSize)
		if err != nil {
			return nil, errors.Join(err, ring.Release())
		}
		a.page = &recordPage{Mapping: records}
		p.pinned += int64(pageSize)
	}
	p.page, p.record = a.page, unsafe.Add(a.page.Base(), a.page.used)
	p.page.live++
	if p.page.used += a.lineSize; p.page.used+a.lineSize > pageSize {
		a.page = nil
	}
	p.others = a.device.Kernel.Ledger().Pinned()
	a.device.Kernel.Ledger().Add(p.pinned)
	return p, nil
}

func (p *placement) ringAddress() uint64   { return uint64(uintptr(p.ring.Base())) }
func (p *placement) recordAddress() uint64 { return uint64(uintptr(p.record)) }

// word returns one half of the doorbell record.
func (p *placement) word(offset uintptr) *uint32 { return (*uint32)(unsafe.Add(p.record, offset)) }

// abandon releases the memory of a queue that the kernel refused to create.
func (p *placement) abandon(refusal error) error {
	others := max(p.others, p.from.device.Kernel.Ledger().Pinned()-p.pinned)
	return errors.Join(&provider.PinError{Bytes: p.pinned, Pinned: others, Err: refusal}, p.release())
}

func (p *placement) release() error {
	a := p.from
	a.mu.Lock()
	defer a.mu.Unlock()
	err := a.unpin(p.ring)
	if p.page.live--; p.page.live > 0 {
		return err
	}
	if a.page == p.page {
		a.page = nil
	}
	return errors.Join(err, a.unpin(p.page.Mapping))
}

func (a *allocator) unpin(m *provider.Mapping) error {
	a.device.Kernel.Ledger().Add(-int64(len(m.Bytes())))
	return m.Release()
}
