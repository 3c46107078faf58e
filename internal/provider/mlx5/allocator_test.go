package mlx5

import (
	"bytes"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/provider"
)

// allocatorModel knows every address that an allocator has handed out. It keeps
// released placements reachable, as a poll that races with Close would.
type allocatorModel struct {
	allocator
	pageSize   uint64
	live, dead []*placement
}

func TestAllocatorPlacesNothingByLuck(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kernel := sim.New(&sim.Config{PageSize: rapid.SampledFrom([]int{4 << 10, 16 << 10, 64 << 10}).Draw(t, "page size")})
		m := &allocatorModel{pageSize: uint64(kernel.PageSize())}
		m.device, m.lineSize = provider.Device{Kernel: kernel}, rapid.SampledFrom([]int{64, 128, 256, 1024}).Draw(t, "cache line")
		t.Repeat(map[string]func(*rapid.T){
			"place": func(t *rapid.T) {
				size := rapid.IntRange(1, 3*kernel.PageSize()).Draw(t, "ring size")
				for range rapid.IntRange(1, 8).Draw(t, "queues") {
					m.placeAndCheck(t, size)
				}
			},
			"release": func(t *rapid.T) {
				if len(m.live) == 0 {
					t.Skip()
				}
				m.releaseOne(t, rapid.IntRange(0, len(m.live)-1).Draw(t, "which"))
			},
			"": m.checkLedger,
		})
		for len(m.live) > 0 {
			m.releaseOne(t, 0)
		}
		m.checkLedger(t)
		if err := kernel.Close(); err != nil {
			t.Fatal(err)
		}
	})
}

func (m *allocatorModel) placeAndCheck(t *rapid.T, size int) {
	p, err := m.place(size)
	if err != nil {
		t.Fatal(err)
	}
	ring, length, record, line := p.ringAddress(), uint64(len(p.ring.Bytes())), p.recordAddress(), uint64(m.lineSize)
	if ring%m.pageSize != 0 || length%m.pageSize != 0 || length < uint64(size) || length >= uint64(size)+m.pageSize {
		t.Fatalf("a ring of %d bytes got %d at %#x, not the fewest whole pages", size, length, ring)
	}
	if page := uint64(uintptr(p.page.Base())); record%line != 0 || record < page || record+line > page+m.pageSize {
		t.Fatalf("record %#x is not a line of its page %#x", record, page)
	}
	for _, other := range slices.Concat(m.live, m.dead) {
		if other.recordAddress()/line == record/line {
			t.Fatalf("record %#x shares its cache line", record)
		}
		if start := other.ringAddress(); start < ring+length && ring < start+uint64(len(other.ring.Bytes())) {
			t.Fatalf("rings %#x and %#x overlap", start, ring)
		}
	}
	words := unsafe.Slice((*byte)(p.record), recordSize)
	if !bytes.Equal(words, make([]byte, recordSize)) {
		t.Fatalf("a new record holds %x", words)
	}
	copy(words, "counters")
	m.live = append(m.live, p)
}

func (m *allocatorModel) releaseOne(t *rapid.T, i int) {
	p := m.live[i]
	if words := unsafe.Slice((*byte)(p.record), recordSize); string(words) != "counters" {
		t.Fatalf("a live record was changed to %x", words)
	}
	if err := p.release(); err != nil {
		t.Fatal(err)
	}
	// Late stores must neither fault nor reach another queue.
	p.ring.Bytes()[0], *p.word(0) = 1, 1
	m.live, m.dead = slices.Delete(m.live, i, i+1), append(m.dead, p)
}

// checkLedger counts as the kernel does: each ring, and each page with a record in use.
func (m *allocatorModel) checkLedger(t *rapid.T) {
	var want uint64
	pages := map[uint64]bool{}
	for _, p := range m.live {
		want += uint64(len(p.ring.Bytes()))
		pages[p.recordAddress()/m.pageSize] = true
	}
	want += uint64(len(pages)) * m.pageSize
	if got := m.device.Kernel.Ledger().Pinned(); got != int64(want) {
		t.Fatalf("the ledger has %d bytes, want %d", got, want)
	}
}

// A key list is a block of the send ring, so it lies on 64 bytes and within a
// page if the send ring begins on a block.
func TestSendRingBeginsOnABlockAndHoldsItsDepthOfBinds(t *testing.T) {
	device := limits{sendEntry: 512, recvEntry: 512, sendBlocks: maxRing, recvDepth: maxRing}
	rapid.Check(t, func(t *rapid.T) {
		want := provider.Caps{
			SendDepth: rapid.IntRange(0, 4096).Draw(t, "SendDepth"), RecvDepth: rapid.IntRange(0, maxRing).Draw(t, "RecvDepth"),
			SendSGEs: rapid.IntRange(0, 20).Draw(t, "SendSGEs"), RecvSGEs: rapid.IntRange(0, 32).Draw(t, "RecvSGEs"),
			MaxInline: rapid.IntRange(0, 316).Draw(t, "MaxInline"),
		}
		g, err := device.plan(&provider.QPSpec{Caps: want})
		if err != nil {
			t.Fatal(err)
		}
		got := g.caps
		if got.SendDepth < want.SendDepth || got.RecvDepth < want.RecvDepth || got.SendSGEs < want.SendSGEs ||
			got.RecvSGEs < want.RecvSGEs || got.MaxInline < want.MaxInline {
			t.Fatalf("granted only %+v", got)
		}
		const writeHeader = 2 * segmentSize
		largest := roundUp(max(bindSegments*segmentSize, writeHeader+got.SendSGEs*segmentSize, writeHeader+inlineHeader+got.MaxInline), blockSize)
		if g.sendOffset()%blockSize != 0 || got.SendDepth*largest > g.sendBlocks*blockSize {
			t.Fatalf("%+v begins at %d, with requests of %d bytes", g, g.sendOffset(), largest)
		}
	})
}
