package connectx

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// Ring is the memory of a queue. A block of 64 bytes never straddles two pages.
type Ring struct {
	first []byte
	rest  [][]byte // of 1<<shift bytes, but for the last
	shift uint8
	size  int
}

// ContiguousRing is a ring in one piece.
func ContiguousRing(bytes []byte) Ring { return Ring{first: bytes, size: len(bytes)} }

// PageList is how a command names a ring.
type PageList struct {
	// Addresses holds one big-endian word for each page.
	Addresses []byte
	// LogSize is that of a page, in units of 4 KiB.
	LogSize uint8
	// Offset is where the ring starts, in 64ths of a page.
	Offset uint8
}

// Ring finds the first size bytes of the list in memory.
func (l PageList) Ring(memory Memory, size int) (Ring, error) {
	r := Ring{shift: minPageShift + l.LogSize, size: size}
	if r.shift > maxPageShift || l.Offset >= 64 {
		return Ring{}, BadParameter
	}
	page := 1 << r.shift
	for start, list := page/64*int(l.Offset), l.Addresses; size > 0; start, list = 0, list[8:] {
		if len(list) < 8 {
			return Ring{}, BadInputLength
		}
		address := be.Uint64(list)
		piece := memory.At(address+uint64(start), min(size, page-start))
		if piece == nil || address%(1<<minPageShift) != 0 {
			return Ring{}, BadParameter
		}
		if size -= len(piece); r.first == nil {
			r.first = piece
		} else {
			r.rest = append(r.rest, piece)
		}
	}
	return r, nil
}

// From returns the memory from an offset to the end of its page.
func (r *Ring) From(offset int) []byte {
	if offset < len(r.first) {
		return r.first[offset:]
	}
	offset -= len(r.first)
	return r.rest[offset>>r.shift][offset&(1<<r.shift-1):]
}

// read copies an entry out, so that software cannot change it once it is checked.
func (r *Ring) read(into []byte, offset int) {
	for n := 0; n < len(into); {
		n += copy(into[n:], r.From(offset+n))
	}
}

// QueueMemory is a ring with its doorbell record.
type QueueMemory struct {
	Ring   Ring
	Record []byte
}

// fits tells whether the adapter can use the memory for a ring of a size.
func (m *QueueMemory) fits(size int) bool {
	return m.Ring.size >= size && len(m.Record) == RecordSize && extent.Of(m.Record).Start%RecordSize == 0 &&
		extent.Of(m.Ring.first).Start%blockSize == 0
}

// placement is what a queue's memory costs, and what it does against the rules.
// A card learns only later whether they bind, from the first queue pair that
// uses the queue.
type placement struct {
	adapter  *Adapter
	line     uintptr
	cost     int
	problems []string
}

// place takes the memory of a queue that uses the first words of its record.
func (a *Adapter) place(m *QueueMemory, words int) placement {
	p := placement{adapter: a, line: extent.Of(m.Record).Start / CacheLine}
	p.charge(&m.Ring)
	if extent.Of(m.Ring.first).Start%uintptr(a.spec.PageSize) != 0 {
		p.note("a ring does not start a page")
	}
	if a.recordLines[p.line]++; a.recordLines[p.line] > 1 {
		p.note("a record shares its cache line")
	}
	if slices.Max(m.Record[:4*words]) != 0 {
		p.note("a record starts as % x", m.Record)
	}
	return p
}

// charge puts a ring in place of the one that the queue has paid for.
func (p *placement) charge(ring *Ring) {
	p.adapter.budget.used += ring.cost() - p.cost
	p.cost = ring.cost()
}

func (p *placement) note(format string, args ...any) {
	p.problems = append(p.problems, fmt.Sprintf(format, args...))
}

// enforce records each problem as a violation, once.
func (p *placement) enforce() {
	for _, problem := range p.problems {
		p.adapter.fabric.Violate(BadPlacement, 0, "%s", problem)
	}
	p.problems = nil
}

func (p *placement) release() {
	p.adapter.budget.used -= p.cost
	lines := p.adapter.recordLines
	if lines[p.line]--; lines[p.line] == 0 {
		delete(lines, p.line)
	}
}
