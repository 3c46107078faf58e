package sim

import (
	"cmp"
	"os"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// memory is the process's mappings and pinned pages.
type memory struct {
	mappings []*mapping // by address
	pinned   int64
}

type mapping struct {
	bytes    []byte
	whole    []byte   // what the host mapped, with the slack for a larger page
	device   *context // whose file is mapped, if any
	pins     int
	unmapped bool // by the process, but the adapter still has the pages
}

// search returns the mapping that holds an address, or else where one would go.
func (m *memory) search(address uintptr) (index int, found bool) {
	return slices.BinarySearchFunc(m.mappings, address, func(candidate *mapping, address uintptr) int {
		if s := extent.Of(candidate.bytes); address < s.Start || address >= s.End {
			return cmp.Compare(s.Start, address)
		}
		return 0
	})
}

func (m *memory) at(b []byte) *mapping {
	if i, found := m.search(extent.Of(b).Start); found {
		return m.mappings[i]
	}
	return nil
}

func (k *Kernel) mapPages(length int) (*mapping, error) {
	if length <= 0 {
		return nil, os.NewSyscallError("mmap", syscall.EINVAL)
	}
	page := k.config.PageSize
	size := extent.RoundUp(length, page)
	whole, err := sys.Host().MapAnonymous(size + page - os.Getpagesize())
	if err != nil {
		return nil, err
	}
	m := &mapping{whole: whole, bytes: whole[-extent.Of(whole).Start%uintptr(page):][:size]}
	i, _ := k.memory.search(extent.Of(m.bytes).Start)
	k.memory.mappings = slices.Insert(k.memory.mappings, i, m)
	return m, nil
}

// MapAnonymous implements [sys.Kernel].
func (k *Kernel) MapAnonymous(length int) ([]byte, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.syscalls.Decide(MapAnonymous); err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	m, err := k.mapPages(length)
	if err != nil {
		return nil, err
	}
	return m.bytes[:length:length], nil
}

// Detach implements [sys.Kernel].
func (k *Kernel) Detach(bytes []byte) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	m := k.memory.at(bytes)
	if m == nil {
		return os.NewSyscallError("mmap", syscall.EINVAL)
	}
	if !k.letGo(m) {
		return nil
	}
	return sys.Host().Detach(m.whole)
}

// Unmap implements [sys.Kernel].
func (k *Kernel) Unmap(bytes []byte) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	m := k.memory.at(bytes)
	if m == nil || m.unmapped {
		return os.NewSyscallError("munmap", syscall.EINVAL)
	}
	if m.unmapped = true; !k.letGo(m) {
		return nil
	}
	return k.memory.unmap(m)
}

// letGo ends the process's hold on a mapping's pages, and tells whether the adapter has none either.
func (k *Kernel) letGo(m *mapping) bool {
	if ctx := m.device; ctx != nil {
		for offset := 0; offset < len(m.bytes); offset += connectx.UARSize {
			delete(k.registers, extent.Of(m.bytes[offset:]).Start)
		}
		m.device, k.lastPage = nil, nil
		ctx.release()
	}
	if m.pins > 0 {
		k.fabric.Violate(connectx.BadPlacement, 0, "%d bytes at %p were unmapped while pinned", len(m.bytes), m.bytes)
	}
	return m.pins == 0
}

func (m *memory) unmap(old *mapping) error {
	m.mappings = lists.Without(m.mappings, old)
	return sys.Host().Unmap(old.whole)
}

// pinned is memory that the adapter may reach.
type pinned struct {
	bytes   []byte
	mapping *mapping // nil in the Go heap
	charge  int64
}

// pin follows ib_umem_get: every page that a range touches counts, each time.
func (k *Kernel) pin(address, length uint64, write bool) (pinned, error) {
	const addressSpace = 1 << 48
	switch {
	case length == 0 || address+length < address:
		return pinned{}, syscall.EINVAL
	case k.LockLimit() == 0:
		return pinned{}, syscall.EPERM
	}
	page := uint64(k.config.PageSize)
	charge := ((address+length-1)/page - address/page + 1) * page
	switch {
	case charge > uint64(max(k.LockLimit()-k.memory.pinned, 0)):
		return pinned{}, syscall.ENOMEM
	case address < page || address+length > addressSpace:
		return pinned{}, syscall.EFAULT
	}
	p := pinned{bytes: userBytes(address, int(length)), charge: int64(charge)}
	if p.mapping = k.memory.at(p.bytes); p.mapping != nil {
		if p.mapping.unmapped || extent.Of(p.bytes).End > extent.Of(p.mapping.bytes).End {
			return pinned{}, syscall.EFAULT
		}
		p.mapping.pins++
	} else if !pinnable(extent.Of(p.bytes), write) {
		return pinned{}, syscall.EFAULT
	}
	k.memory.pinned += p.charge
	return p, nil
}

func (k *Kernel) unpin(p *pinned) {
	k.memory.pinned -= p.charge
	if m := p.mapping; m != nil {
		if m.pins--; m.pins == 0 && m.unmapped {
			_ = k.memory.unmap(m) // it cannot fail for pages that the host mapped
		}
	}
	*p = pinned{}
}
